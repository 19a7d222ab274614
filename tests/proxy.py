"""An HTTP proxy on the loopback that records requests, and fails them as an object store in trouble would."""

import http.client
import socket
import struct
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy:
    """Forwards to the port `target`.

    `fault(method, path)` is asked before each request, and may block. It returns None to forward the request, a
    status to answer with, "reset" to drop the connection, "lost" to forward and drop it then, or "cut" to drop
    it in the middle of the answer.
    """

    def __init__(self, target):
        self.target, self.port = target, 0
        self.fault = lambda method, path: None
        self.requests = []  # the method, the path and the answer's length of each one that was forwarded

    def __enter__(self):
        self.listen()
        return self

    def __exit__(self, *_):
        self.refuse()

    def listen(self):
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.proxy, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def refuse(self):
        """Closes the port, until `listen`."""
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
    block_on_close = False

    def shutdown_request(self, request):
        request.close()  # without a shutdown first, which would turn a reset into an orderly end


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        proxy, self.close_connection = self.server.proxy, True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy.fault(self.command, self.path)
        status, headers, content = fault, [], b""
        if fault in (None, "lost", "cut"):
            with closing(http.client.HTTPConnection("127.0.0.1", proxy.target)) as upstream:
                sent = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
                upstream.request(self.command, self.path, body or None, sent)
                reply = upstream.getresponse()
                status, headers, content = reply.status, reply.getheaders(), reply.read()
            proxy.requests.append((self.command, self.path, len(content)))
        if fault in ("reset", "lost") or (fault == "cut" and not content):
            return self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() not in ("connection", "content-length", "keep-alive", "transfer-encoding"):
                    self.send_header(name, value)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer
