"""Posts JSON to a server that the user names, and keeps its secrets out of every error."""

import json
import re
import ssl
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import requests
from requests.auth import HTTPBasicAuth

from chatflow.config.addresses import hide_credentials
from chatflow.config.scrubbing import scrub
from chatflow.config.secret_rules import mask
from chatflow.config.timeouts import LONGEST_WAIT
from chatflow.records.errors import Refused
from chatflow.rewards.call_runner import RetryAdvice

MAX_RETRY_AFTER = 900  # seconds
_MAX_REPLY = 64 << 20  # bytes
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class ServerError(RetryAdvice):
    """The server gave no usable reply."""

    status: int | None = None


class JsonEndpoint:
    """A client of a URL that takes and gives JSON.

    `key` is the URL's place in the config, and `expected` shows the form of a reply in error messages.
    """

    def __init__(
        self, url: str, timeout: float, key: str, expected: str, headers: Mapping[str, str] | None = None
    ) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise Refused(f"{key}: this is no server address; write http://HOST:PORT/PATH")
        parts_without_login = parts._replace(netloc=parts.netloc.rpartition("@")[2])
        self._url, self._timeout, self._expected = parts_without_login.geturl(), timeout, expected
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        self.address = hide_credentials(parts_without_login._replace(query="", fragment="").geturl(), mask)
        """The URL for messages, without the login, the query and any token in the path."""
        # As bytes, since requests would encode text as Latin-1.
        user, password = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
        self._login = HTTPBasicAuth(user, password) if user else None
        proxies = {} if parts.hostname in _LOOPBACK else requests.utils.get_environ_proxies(self._url)
        self._proxies = {scheme: proxy for scheme, proxy in proxies.items() if scheme in ("http", "https")}

    def post(self, body: Any) -> Any:
        """The server's reply to `body`. Raises `ServerError`."""
        try:
            response, reply = self._post(json.dumps(body, default=str).encode())
        except (requests.RequestException, ValueError) as error:
            raise ServerError(f"did not answer: {_reason(error)}") from None
        if response.status_code >= 300:
            raise _refusal(response, reply)
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise self.malformed(reply) from None

    def malformed(self, reply: bytes) -> ServerError:
        return ServerError(f"answered {_beginning(reply, 80).encode()!r}; it must send JSON: {self._expected}")

    def _post(self, body: bytes) -> tuple[requests.Response, bytes]:
        # Trust the system's certificates, which may include a company's own, and not the list that requests bundles.
        certificates = ssl.get_default_verify_paths()
        with requests.Session() as session:
            session.trust_env = False  # or it would send logins from ~/.netrc, and send the loopback to a proxy
            with session.post(
                self._url,
                body,
                headers=self._headers,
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


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply's `Retry-After` asks for. A date counts from the reply's own, as clocks may differ."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if (until := _date(value)) is None:
        return None
    return max((until - (_date(headers.get("Date", "")) or datetime.now(UTC))).total_seconds(), 0.0)


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def _refusal(response: requests.Response, reply: bytes) -> ServerError:
    message = f"answered {response.status_code} {response.reason}: {_beginning(reply, 300)}"
    seconds = retry_after(response.headers)
    if too_long := seconds is not None and seconds > MAX_RETRY_AFTER:
        message += f" (it asks to wait {seconds:,.0f} s, and the limit is {MAX_RETRY_AFTER})"
    error = ServerError(message)
    error.status, error.is_final, error.retry_after = response.status_code, too_long, None if too_long else seconds
    return error


def _beginning(reply: bytes, characters: int) -> str:
    """The beginning of a reply, without secrets. They are removed first, since half of one is not recognised."""
    return scrub(reply[:20_000].decode(errors="replace"))[:characters]


def _reason(error: BaseException) -> str:
    """The root cause of a failed request. The errors around it quote the URL, with any secret in its query."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, ValueError) and not isinstance(error, ssl.SSLError):  # it quotes what it cannot parse
        return f"its address, its proxy's address or its reply is malformed ({type(error).__name__})"
    return str(error)
