"""Google Cloud Storage, through its JSON API."""

import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import google.auth
import requests
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession

from chatflow.storage.buckets import base
from chatflow.storage.buckets.base import Address, Chunk, Page, Unavailable
from chatflow.storage.threads import in_parallel

_OPTIONS = ("scheme", "endpoint_override", "location", "project_id")  # the last two concern only new buckets
_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_BINARY = "application/octet-stream"
_MAX_SOURCES = 32  # of one compose request


class GcsBucket:
    """The `Bucket` of `gs://[anonymous@]BUCKET/PATH`. An upload's parts are objects in a temporary folder."""

    def __init__(self, address: Address) -> None:
        address.allow_options(_OPTIONS)
        if address.password or address.user not in ("", "anonymous"):
            raise ValueError('its only login is "anonymous@" (credentials go in GOOGLE_APPLICATION_CREDENTIALS)')
        self.root = address.path
        endpoint, objects = address.endpoint("storage.googleapis.com"), f"storage/v1/b/{quote(address.bucket_name())}/o"
        self._objects, self._uploads = f"{endpoint}/{objects}", f"{endpoint}/upload/{objects}"
        self._bucket_exists = False
        self._session = requests.Session() if address.user else _authorized_session()
        self._session.mount(endpoint, requests.adapters.HTTPAdapter(pool_maxsize=base.CONNECTIONS))

    def get(self, key: str, start: int, length: int) -> Chunk:
        headers = {"Range": f"bytes={start}-{start + length - 1}"}
        reply = self._request("GET", self._url(key), params={"alt": "media"}, headers=headers)
        if reply.status_code == 416:
            return Chunk(b"", 0, "")
        size = base.whole_size(reply.headers["Content-Range"]) if reply.status_code == 206 else len(reply.content)
        return Chunk(reply.content, size, reply.headers.get("X-Goog-Generation", ""))

    def put(self, key: str, data: bytes) -> None:
        kind, content_type = "media", _BINARY
        if not data:  # not every server takes a request without a body
            kind, content_type = "multipart", "multipart/related; boundary=part"
            parts = ("application/json", json.dumps({"name": key})), (_BINARY, "")
            body = "".join(f"--part\r\nContent-Type: {each}\r\n\r\n{text}\r\n" for each, text in parts)
            data = f"{body}--part--".encode()
        params = {"uploadType": kind, "name": key}
        self._request("POST", self._uploads, params=params, data=data, headers={"Content-Type": content_type})

    def delete(self, key: str) -> None:
        self._request("DELETE", self._url(key))

    def page(self, prefix: str, *, recursive: bool, limit: int, token: str | None) -> Page:
        params = {"prefix": prefix, "delimiter": None if recursive else "/", "maxResults": limit, "pageToken": token}
        params["fields"] = "items(name,size),prefixes,nextPageToken"
        try:
            reply = self._request("GET", self._objects, params=params).json()
        except ValueError:
            raise OSError("the server's answer is not that of Google Cloud Storage") from None
        objects = {entry["name"]: int(entry["size"]) for entry in reply.get("items", ())}
        return Page(objects, reply.get("prefixes", []), reply.get("nextPageToken"))

    def begin_upload(self, key: str) -> str:
        parent, slash, name = key.rpartition("/")
        return f"{parent}{slash}.{name}.{uuid.uuid4().hex}.tmp/"

    def put_part(self, key: str, upload: str, number: int, data: bytes) -> str:
        self.put(part := f"{upload}{number}", data)
        return part

    def finish_upload(self, key: str, upload: str, parts: Sequence[str]) -> None:
        while len(parts) > _MAX_SOURCES:
            groups = [parts[start : start + _MAX_SOURCES] for start in range(0, len(parts), _MAX_SOURCES)]
            parts = [self._compose(f"{group[0]}-joined", group) for group in groups]
        self._compose(key, parts)

    def discard_upload(self, key: str, upload: str, *, finished: bool) -> None:
        def delete(part: str) -> None:
            with suppress(FileNotFoundError):
                self.delete(part)

        while parts := self.page(upload, recursive=True, limit=1000, token=None).objects:
            in_parallel(delete, parts)

    def _compose(self, key: str, sources: Sequence[str]) -> str:
        body = {"sourceObjects": [{"name": name} for name in sources], "destination": {"contentType": _BINARY}}
        self._request("POST", f"{self._url(key)}/compose", json=body)
        return key

    def _url(self, key: str) -> str:
        return f"{self._objects}/{quote(key, safe='')}"

    def _request(self, method: str, url: str, **arguments: Any) -> requests.Response:
        try:
            timeout = base.CONNECT_SECONDS, base.SILENCE_SECONDS
            reply = self._session.request(method, url, timeout=timeout, **arguments)
        except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError) as error:
            raise base.connection_error(error) from None
        except GoogleAuthError as error:
            if isinstance(error, TransportError) or isinstance(error.__cause__, TransportError) or error.retryable:
                raise Unavailable(f"no access token could be fetched ({error})", answered=False) from None
            raise OSError(f"the credentials were refused ({error})") from None
        if reply.status_code == 404:
            if url in (self._objects, self._uploads):
                raise base.http_error(404, "there is no such bucket")
            if not self._bucket_exists:  # a missing bucket has the same status as a missing object
                self.page(self.root, recursive=False, limit=1, token=None)
            raise FileNotFoundError("there is no such object")
        if not reply.ok and reply.status_code != 416:
            raise base.http_error(reply.status_code, _reason(reply))
        self._bucket_exists = True
        return reply


def _authorized_session() -> requests.Session:
    try:
        credentials, _ = google.auth.default(scopes=[_SCOPE])
    except GoogleAuthError as error:
        raise OSError(f"no usable credentials were found ({error})") from None
    session: requests.Session = AuthorizedSession(credentials)
    return session


def _reason(reply: requests.Response) -> str:
    try:
        return str(reply.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return reply.reason
