"""A reward function that asks an HTTP server, in OpenRLHF's protocol."""

import json
import ssl
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import requests
from requests.auth import HTTPBasicAuth

from chatflow.config.addresses import hide_credentials
from chatflow.config.scrubbing import scrub
from chatflow.config.secret_rules import mask
from chatflow.config.timeouts import LONGEST_WAIT
from chatflow.records.errors import Refused

_MAX_REPLY = 64 << 20  # bytes
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class ServerError(Exception):
    """The server gave no usable reply."""


class RewardServer:
    """A reward function that posts a batch of samples to a URL, and returns the JSON that comes back."""

    def __init__(self, url: str, timeout: float, key: str) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise Refused(f"{key}: this is no server address; write http://HOST:PORT/PATH")
        parts_without_login = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        self._url, self._timeout = parts_without_login.geturl(), timeout
        self.address = hide_credentials(parts_without_login._replace(query="", fragment="").geturl(), mask)
        """The URL for messages, without the login, the query and any token in the path."""
        # As bytes, since requests would encode text as Latin-1.
        user, password = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
        self._login = HTTPBasicAuth(user, password) if user else None
        proxies = {} if parts.hostname in _LOOPBACK else requests.utils.get_environ_proxies(self._url)
        self._proxies = {scheme: proxy for scheme, proxy in proxies.items() if scheme in ("http", "https")}

    def __call__(self, queries: list[str], prompts: list[str], labels: list[Any]) -> Any:
        body = json.dumps({"query": queries, "prompts": prompts, "labels": labels}, default=str).encode()
        try:
            response, reply = self._post(body)
        except (requests.RequestException, ValueError) as error:
            raise ServerError(f"did not answer: {_reason(error)}") from None
        if response.status_code >= 300:
            detail = _beginning(reply, 300)
            raise ServerError(f"answered {response.status_code} {response.reason}: {detail}")
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise ServerError(
                f'answered {_beginning(reply, 80).encode()!r}; it must send JSON: {{"rewards": [...]}}'
            ) from None

    def _post(self, body: bytes) -> tuple[requests.Response, bytes]:
        # Trust the system's certificates, which may include a company's own, and not the list that requests bundles.
        certificates = ssl.get_default_verify_paths()
        with requests.Session() as session:
            session.trust_env = False  # or it would send logins from ~/.netrc, and send the loopback to a proxy
            with session.post(
                self._url,
                body,
                headers={"Content-Type": "application/json"},
                auth=self._login,
                proxies=self._proxies,
                timeout=min(self._timeout, LONGEST_WAIT),
                verify=certificates.cafile or certificates.capath or True,
                stream=True,
            ) as response:
                reply = bytearray()
                for block in response.iter_content(1 << 16):
                    reply += block
                    if len(reply) > _MAX_REPLY:
                        break
                return response, bytes(reply)


def _beginning(reply: bytes, characters: int) -> str:
    """Secrets go before the text is cut, since half of one would not be recognised."""
    return scrub(reply[:20_000].decode(errors="replace"))[:characters]


def _reason(error: BaseException) -> str:
    """The root cause of a failed request. The errors around it quote the URL, with any secret in its query."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, ValueError) and not isinstance(error, ssl.SSLError):  # it quotes what it cannot parse
        return f"its address, its proxy's address or its reply is malformed ({type(error).__name__})"
    return str(error)
