"""Servers for Google Cloud Storage and Azure on the loopback, beside that for S3, as pytest fixtures."""

import base64
import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager

import pytest

from chatflow.runtime.ports import reserved_port
from chatflow.storage.folder import Folder
from tests.proxy import Proxy

STORES = ["s3", "gcs", "azure"]
AZURE_ACCOUNT, AZURE_KEY = "madeup", base64.b64encode(b"a made-up key, for tests?>>>").decode()


@contextmanager
def _serving(command, port, home, **environment):
    with (home / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=home, env={**os.environ, **environment}, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while not _listens(port):
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{command[0]} did not start:\n{(home / 'log').read_text()[-3000:]}")
            time.sleep(0.05)
        yield
    finally:
        server.kill()
        server.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def gcs_port(tmp_path_factory):
    """Starts gcp-storage-emulator with the bucket `runs`."""
    if importlib.util.find_spec("gcp_storage_emulator") is None:
        pytest.skip("not installed: gcp-storage-emulator")
    port = reserved_port()
    flags = ["--host=127.0.0.1", f"--port={port}", "--default-bucket=runs", "--in-memory", "--quiet"]
    with _serving(
        [sys.executable, "-m", "gcp_storage_emulator", "start", *flags], port, tmp_path_factory.mktemp("gcs")
    ):
        yield port


@pytest.fixture(scope="session")
def azure_port(tmp_path_factory):
    """Starts Azurite with the container `runs`, and puts its key in the environment, so that no other is sought."""
    from azure.storage.blob import ContainerClient

    if (azurite := shutil.which("azurite-blob")) is None:
        pytest.skip("needs Azurite's `azurite-blob` on PATH (npm has it)")
    port = reserved_port()
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    command = [azurite, "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags]
    with (
        _serving(command, port, tmp_path_factory.mktemp("azurite"), AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AZURE_STORAGE_KEY", AZURE_KEY)
        key = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
        ContainerClient(f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}", "runs", key).create_container()
        yield port


@pytest.fixture
def gcs_uri(gcs_port):
    return f"gs://anonymous@runs/{uuid.uuid4().hex}?endpoint_override=127.0.0.1:{gcs_port}&scheme=http"


@pytest.fixture
def azure_uri(azure_port):
    return f"abfs://{AZURE_ACCOUNT}@127.0.0.1:{azure_port}/runs/{uuid.uuid4().hex}?enable_tls=false"


@pytest.fixture(params=STORES)
def store_uri(request):
    """The URI of a folder that does not exist yet, once in each store."""
    return request.getfixturevalue(f"{request.param}_uri")


@pytest.fixture(params=["local", *STORES])
def any_folder(request, tmp_path):
    """A `Folder` that does not exist yet, on disk and then in each store."""
    return Folder(tmp_path / "run" if request.param == "local" else request.getfixturevalue(f"{request.param}_uri"))


@contextmanager
def proxied(uri):
    """A `Proxy` in front of the server of `uri`, and the URI that leads through it."""
    port = re.search(r"127\.0\.0\.1:(\d+)", uri)
    with Proxy(int(port[1])) as proxy:
        yield proxy, uri.replace(port[0], f"127.0.0.1:{proxy.port}")
