"""A reward function that asks an HTTP server, in OpenRLHF's protocol."""

import base64
import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from chatflow.records.errors import Refused

_MAX_REPLY = 64 << 20  # bytes


class ServerError(Exception):
    """The server gave no usable reply."""


class RewardServer:
    def __init__(self, url: str, timeout: float, key: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise Refused(f"{key}: this is no server address; write http://HOST:PORT/PATH")
        parts_without_login = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        self._url, self._timeout = parts_without_login.geturl(), timeout
        self.address = parts_without_login._replace(query="").geturl()
        """For messages: without the parts that can hold a secret."""
        self._headers = {"Content-Type": "application/json"}
        if parts.username:
            login = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))

    def __call__(self, queries: list[str], prompts: list[str], labels: list[Any]) -> Any:
        body = json.dumps({"query": queries, "prompts": prompts, "labels": labels}, default=str).encode()
        request = urllib.request.Request(self._url, body, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                reply = response.read(_MAX_REPLY)
        except urllib.error.HTTPError as error:
            with error:
                detail = error.read(300).decode(errors="replace")
            raise ServerError(f"answered {error.code} {error.reason}: {detail}") from None
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"did not answer: {getattr(error, 'reason', error)}") from None
        try:
            return json.loads(reply)
        except ValueError:
            raise ServerError(f'answered {reply[:80]!r}; it must send JSON: {{"rewards": [...]}}') from None
