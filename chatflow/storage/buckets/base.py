"""What S3, Google Cloud Storage and Azure Blob Storage have in common: a URI, and a bucket's requests."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from urllib.parse import parse_qsl, unquote, urlsplit

from chatflow.records.errors import RunFailed, suggest

CONNECT_SECONDS, SILENCE_SECONDS = 10, 60  # how long a request waits for a connection, and for its next byte
CONNECTIONS = 32  # kept open for reuse
RETRY_OPTION = "retry_limit_seconds"


class Unavailable(RunFailed):
    """A failure that may pass: the store is overloaded or broken, or, unless it `answered`, cannot be reached."""

    def __init__(self, message: str, *, answered: bool = True) -> None:
        super().__init__(message)
        self.answered = answered


class Chunk(NamedTuple):
    """A range of an object, with the whole object's size and version. The version is empty if the store gave none."""

    data: bytes
    size: int
    version: str


class Page(NamedTuple):
    """One page of a listing: objects with their sizes, folders (ending in a slash), and the next page's token."""

    objects: dict[str, int]
    folders: list[str]
    token: str | None


class Bucket(Protocol):
    """A bucket, or in Azure a container. Any thread may call it, and it never repeats a request itself.

    A method raises `FileNotFoundError` for a missing object, `Unavailable` for a failure that may pass, and
    another `OSError` for one that will not, such as wrong credentials or a missing bucket.
    """

    root: str
    """The key of the URI's folder, without a slash at either end."""

    def get(self, key: str, start: int, length: int) -> Chunk:
        """Reads up to `length` bytes, all of one version."""

    def put(self, key: str, data: bytes) -> None:
        """Replaces an object atomically."""

    def delete(self, key: str) -> None: ...

    def page(self, prefix: str, *, recursive: bool, limit: int, token: str | None) -> Page: ...

    def begin_upload(self, key: str) -> str:
        """Begins to write an object in parts, and returns the upload's id."""

    def put_part(self, key: str, upload: str, number: int, data: bytes) -> str:
        """Stores a part, numbered from 1, and returns its id. The object does not change."""

    def finish_upload(self, key: str, upload: str, parts: Sequence[str]) -> None:
        """Replaces the object atomically by the parts. It may be repeated."""

    def discard_upload(self, key: str, upload: str, *, finished: bool) -> None:
        """Frees the parts."""


@dataclass(frozen=True, repr=False)
class Address:
    """The parts of a URI, with percent-escapes decoded. Its methods raise `ValueError`."""

    user: str
    password: str
    host: str  # with its port
    path: str
    options: dict[str, str]

    @classmethod
    def parse(cls, uri: str) -> "Address":
        try:
            parts = urlsplit(uri, allow_fragments=False)
            _ = parts.port
        except ValueError:  # whose message may quote a piece of a password
            raise ValueError("it is not a valid URI") from None
        user, password, path = (unquote(part or "") for part in (parts.username, parts.password, parts.path))
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        return cls(user, password, parts.netloc.rpartition("@")[2], path.strip("/"), options)

    def allow_options(self, names: Collection[str]) -> None:
        known = [*names, RETRY_OPTION]
        for name in self.options:
            if name not in known:
                raise ValueError(f'"{name}" is not an option of this store ({suggest(name, known)})')

    def bucket_name(self) -> str:
        if not self.host or ":" in self.host:
            raise ValueError("it does not begin with a bucket's name (a server of your own goes in endpoint_override)")
        return self.host

    def endpoint(self, default: str = "") -> str:
        """The server's URL, from the options `scheme` and `endpoint_override`. Empty if there is no host."""
        scheme, host = self.options.get("scheme", "https"), self.options.get("endpoint_override") or default
        if scheme not in ("http", "https"):
            raise ValueError("the option scheme must be http or https")
        return (host if "://" in host or not host else f"{scheme}://{host}").rstrip("/")

    def is_on(self, option: str) -> bool:
        """The value of a switch that is on by default."""
        value = self.options.get(option, "true").lower()
        if value not in ("true", "1", "false", "0"):
            raise ValueError(f"the option {option} must be true or false")
        return value in ("true", "1")


def http_error(status: int, reason: str) -> Exception:
    """The error for an HTTP status, other than that of a missing object."""
    message = f"the store answered {status} ({reason})"
    may_pass = status in (408, 429) or (status >= 500 and status not in (501, 505))
    return Unavailable(message) if may_pass else OSError(message)


def connection_error(error: BaseException) -> Exception:
    """The error for a request that got no answer. It gives only the first cause, since the others quote the URL."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return OSError(f"the store's certificate is not trusted ({error})")
    reason = re.sub(r".*\[Errno -?[0-9]+\] ", "", str(error)) or type(error).__name__
    return Unavailable(f"the connection failed ({reason})", answered=False)


def whole_size(content_range: str) -> int:
    """The object's size in a header such as `bytes 0-9/100`."""
    return int(content_range.rpartition("/")[2])
