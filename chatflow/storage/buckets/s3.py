"""Amazon S3 and the servers that speak its protocol, through botocore."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import botocore.parsers
import botocore.session
import urllib3.exceptions
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from chatflow.storage.buckets import base
from chatflow.storage.buckets.base import Address, Chunk, Page, Unavailable

_OPTIONS = ("region", "scheme", "endpoint_override", "tls_ca_file_path", "tls_ca_dir_path", "tls_verify_certificates")
# pyarrow's URIs may have these too. They concern nothing that chatflow does.
_UNUSED_OPTIONS = ("allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open", "smart_defaults")
# These may pass although their status does not say so.
_PASSING_CODES = ("RequestTimeout", "OperationAborted", "SlowDown", "InternalError", "IncompleteBody")
_NO_ANSWER = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)


class _PastTheEnd(OSError):
    """A range begins where the object has no byte, as any range of an empty object does."""


class S3Bucket:
    """The `Bucket` of `s3://[KEY:SECRET@]BUCKET/PATH`."""

    def __init__(self, address: Address) -> None:
        address.allow_options(_OPTIONS + _UNUSED_OPTIONS)
        self._name, self.root = address.bucket_name(), address.path
        options, endpoint = address.options, address.endpoint()
        authorities = options.get("tls_ca_file_path") or options.get("tls_ca_dir_path") or None
        with _errors():
            session = botocore.session.Session()
            if address.user:
                session.set_credentials(address.user, address.password)
            config = Config(
                signature_version=None if session.get_credentials() else UNSIGNED,  # a public bucket needs none
                s3={"addressing_style": "path"} if endpoint else None,
                retries={"total_max_attempts": 1},
                connect_timeout=base.CONNECT_SECONDS,
                read_timeout=base.SILENCE_SECONDS,
                max_pool_connections=base.CONNECTIONS,
                # Many servers other than Amazon's refuse the checksums that are sent by default.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            self._client = session.create_client(
                "s3",
                region_name=options.get("region") or os.environ.get("AWS_REGION") or None,
                endpoint_url=endpoint or None,
                use_ssl=options.get("scheme") != "http",
                verify=address.is_on("tls_verify_certificates") and authorities,
                config=config,
            )

    def get(self, key: str, start: int, length: int) -> Chunk:
        with suppress(_PastTheEnd), _errors():
            reply = self._client.get_object(Bucket=self._name, Key=key, Range=f"bytes={start}-{start + length - 1}")
            data = reply["Body"].read()
            size = base.whole_size(reply["ContentRange"]) if "ContentRange" in reply else len(data)
            return Chunk(data, size, reply.get("ETag", ""))
        return Chunk(b"", 0, "")

    def put(self, key: str, data: bytes) -> None:
        with _errors():
            self._client.put_object(Bucket=self._name, Key=key, Body=data)

    def delete(self, key: str) -> None:
        with _errors():
            self._client.delete_object(Bucket=self._name, Key=key)

    def page(self, prefix: str, *, recursive: bool, limit: int, token: str | None) -> Page:
        more = ({} if recursive else {"Delimiter": "/"}) | ({"ContinuationToken": token} if token else {})
        with _errors():
            reply = self._client.list_objects_v2(Bucket=self._name, Prefix=prefix, MaxKeys=limit, **more)
        objects = {entry["Key"]: entry["Size"] for entry in reply.get("Contents", ())}
        folders = [entry["Prefix"] for entry in reply.get("CommonPrefixes", ())]
        return Page(objects, folders, reply.get("NextContinuationToken"))

    def begin_upload(self, key: str) -> str:
        with _errors():
            return str(self._client.create_multipart_upload(Bucket=self._name, Key=key)["UploadId"])

    def put_part(self, key: str, upload: str, number: int, data: bytes) -> str:
        with _errors():
            reply = self._client.upload_part(Bucket=self._name, Key=key, UploadId=upload, PartNumber=number, Body=data)
        return str(reply["ETag"])

    def finish_upload(self, key: str, upload: str, parts: Sequence[str]) -> None:
        listed = {"Parts": [{"PartNumber": number, "ETag": part} for number, part in enumerate(parts, 1)]}
        with _errors():
            self._client.complete_multipart_upload(Bucket=self._name, Key=key, UploadId=upload, MultipartUpload=listed)

    def discard_upload(self, key: str, upload: str, *, finished: bool) -> None:
        if not finished:
            with _errors():
                self._client.abort_multipart_upload(Bucket=self._name, Key=key, UploadId=upload)


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        status, details = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response.get("Error", {})
        code = details.get("Code", "")
        reason = ": ".join(filter(None, (code if code != str(status) else "", details.get("Message"))))
        if code == "NoSuchKey":
            raise FileNotFoundError(reason) from None
        if status == 416:
            raise _PastTheEnd(reason) from None
        if code in _PASSING_CODES:
            raise Unavailable(f"the store answered {status} ({reason})") from None
        raise base.http_error(status, reason) from None
    except _NO_ANSWER as error:
        raise base.connection_error(error) from None
    except botocore.parsers.ResponseParserError:
        raise OSError("the server's answer is not that of S3") from None
    except exceptions.BotoCoreError as error:
        raise OSError(" ".join(str(error).split())) from None
