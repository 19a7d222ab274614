"""Azure Blob Storage, through Microsoft's client."""

import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote, urlencode

from azure.core import exceptions
from azure.storage.blob import BlobBlock, BlobPrefix, ContainerClient

from chatflow.storage.buckets import base
from chatflow.storage.buckets.base import Address, Chunk, Page

_BLOB_HOSTS, _DFS_HOSTS = ".blob.core.windows.net", ".dfs.core.windows.net"
_OPTIONS = (
    *("blob_storage_authority", "dfs_storage_authority", "enable_tls"),
    *("credential_kind", "tenant_id", "client_id", "client_secret"),
)
# The fields of a shared access signature (SAS).
_SAS_OPTIONS = (
    *("sig", "sv", "ss", "sr", "srt", "sp", "st", "se", "si", "sip", "spr", "sdd", "ses", "scid", "saoid", "suoid"),
    *("skoid", "sktid", "skt", "ske", "sks", "skv", "skdutid", "sduoid", "rscc", "rscd", "rsce", "rscl", "rsct"),
)
_CREDENTIAL_CLASSES = {
    "default": "DefaultAzureCredential",
    "cli": "AzureCliCredential",
    "environment": "EnvironmentCredential",
    "workload_identity": "WorkloadIdentityCredential",
}
_NO_ANSWER = (exceptions.ServiceRequestError, exceptions.ServiceResponseError, exceptions.IncompleteReadError)

# These warn of each failed request, of which an outage has thousands. chatflow warns of the outage.
for _name in ("azure.storage.blob._shared.response_handlers", "azure.core.pipeline.transport._requests_basic"):
    logging.getLogger(_name).setLevel(logging.ERROR)


class _PastTheEnd(OSError):
    """A range begins where the blob has no byte."""


class AzureContainer:
    """The `Bucket` of an `abfs://` or `abfss://` URI, in any of the forms that pyarrow takes."""

    def __init__(self, address: Address) -> None:
        address.allow_options(_OPTIONS + _SAS_OPTIONS)
        account, authority, path = _locate(address)
        container, _, self.root = path.partition("/")
        if not account or not container:
            raise ValueError("it must name an account and a container, as abfs://ACCOUNT@CONTAINER/RUN does")
        authority = address.options.get("blob_storage_authority", authority)
        host = account + authority if authority.startswith(".") else f"{authority}/{account}"
        self._client = ContainerClient(
            f"{'https' if address.is_on('enable_tls') else 'http'}://{host}",
            container,
            _credential(address, account),
            retry_total=0,
            connection_timeout=base.CONNECT_SECONDS,
            read_timeout=base.SILENCE_SECONDS,
            connection_data_block_size=1 << 20,
        )

    def get(self, key: str, start: int, length: int) -> Chunk:
        with suppress(_PastTheEnd), _errors():
            download = self._client.download_blob(key, start, length)
            size = base.whole_size(download.properties.content_range or "0")
            return Chunk(download.readall(), size, download.properties.etag)
        return Chunk(b"", 0, "")

    def put(self, key: str, data: bytes) -> None:
        with _errors():
            self._client.upload_blob(key, data, overwrite=True)

    def delete(self, key: str) -> None:
        with _errors():
            self._client.delete_blob(key)

    def page(self, prefix: str, *, recursive: bool, limit: int, token: str | None) -> Page:
        listing = self._client.list_blobs if recursive else self._client.walk_blobs
        with _errors():
            pages: Any = listing(prefix or None, results_per_page=limit).by_page(token)
            entries = list(next(pages, ()))
        folders = [entry.name for entry in entries if isinstance(entry, BlobPrefix)]
        objects = {entry.name: entry.size for entry in entries if not isinstance(entry, BlobPrefix)}
        return Page(objects, folders, pages.continuation_token)

    def begin_upload(self, key: str) -> str:
        return uuid.uuid4().hex

    def put_part(self, key: str, upload: str, number: int, data: bytes) -> str:
        part = f"{upload}-{number:05}"  # all ids in a blob must be of one length
        with _errors():
            self._client.get_blob_client(key).stage_block(part, data)
        return part

    def finish_upload(self, key: str, upload: str, parts: Sequence[str]) -> None:
        with _errors():
            self._client.get_blob_client(key).commit_block_list([BlobBlock(part) for part in parts])

    def discard_upload(self, key: str, upload: str, *, finished: bool) -> None:
        """Azure has no such request. It frees blocks that were never committed after a week."""


def _locate(address: Address) -> tuple[str, str, str]:
    """The account, the servers' domain or the one server's address, and the path from the container on."""
    host, user, path = address.host, address.user, address.path
    if host.endswith(_BLOB_HOSTS):
        return host.removesuffix(_BLOB_HOSTS), _BLOB_HOSTS, path
    if host.endswith(_DFS_HOSTS):
        return host.removesuffix(_DFS_HOSTS), _BLOB_HOSTS, f"{user}/{path}".strip("/")
    if "." in host or ":" in host:
        return user, host, path
    return user, _BLOB_HOSTS, f"{host}/{path}".strip("/")


def _credential(address: Address, account: str) -> Any:
    options = address.options
    if "sig" in options:
        return urlencode({name: value for name, value in options.items() if name in _SAS_OPTIONS}, quote_via=quote)
    kind = options.get("credential_kind", "default")
    if kind == "anonymous":
        return None
    if kind not in _CREDENTIAL_CLASSES:
        raise ValueError(f"credential_kind must be anonymous, or one of {', '.join(_CREDENTIAL_CLASSES)}")
    principal = [options.get(name, "") for name in ("tenant_id", "client_id", "client_secret")]
    if kind == "default" and not any(principal):
        if key := address.password or os.environ.get("AZURE_STORAGE_KEY"):
            return {"account_name": account, "account_key": key}
        if token := os.environ.get("AZURE_STORAGE_SAS_TOKEN"):
            return token

    from azure import identity

    if all(principal):
        return identity.ClientSecretCredential(*principal)
    if principal[0] or principal[2]:
        raise ValueError("tenant_id, client_id and client_secret must be given together")
    if principal[1]:
        return identity.ManagedIdentityCredential(client_id=principal[1])
    return getattr(identity, _CREDENTIAL_CLASSES[kind])()


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except _NO_ANSWER as error:
        raise base.connection_error(error) from None
    except exceptions.HttpResponseError as error:
        status, code = error.status_code, getattr(error, "error_code", None)
        if code == "BlobNotFound":
            raise FileNotFoundError("there is no such blob") from None
        if status == 416:
            raise _PastTheEnd() from None
        if isinstance(error, exceptions.ClientAuthenticationError) and not status:
            raise OSError(f"no usable credentials were found ({_first_line(error)})") from None
        if not status or status < 300:  # the body broke off
            raise base.connection_error(error) from None
        raise base.http_error(status, _first_line(error)) from None
    except exceptions.AzureError as error:
        raise OSError(_first_line(error)) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
