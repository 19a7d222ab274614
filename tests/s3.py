"""A real S3 server on the loopback, as pytest fixtures."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest

from chatflow.records.errors import RunFailed
from chatflow.storage.folder import Folder

ACCESS_KEY, SECRET_KEY = "MADEUPACCESSKEY", "made/up+secret"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="session")
def s3_environment():
    """Made-up keys, and no look-up of real ones: by default the AWS SDK asks the EC2 metadata address."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield


@pytest.fixture(scope="session")
def s3_options(s3_environment, tmp_path_factory):
    """Starts seaweedfs with the bucket `runs`, and gives the query that points a URI at it."""
    weed = shutil.which("weed")
    if weed is None:
        pytest.skip("needs seaweedfs's `weed` on PATH (conda-forge has it)")
    home = tmp_path_factory.mktemp("seaweedfs")
    keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (home / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = {
        **ports,
        "dir": home,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": home / "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    options = f"endpoint_override=127.0.0.1:{ports['s3.port']}&scheme=http&region=us-east-1"
    with (home / "log").open("wb") as log:
        command = [weed, "server", *(f"-{flag}={value}" for flag, value in flags.items())]
        # One volume at a time, in place of seven.
        environment = {**os.environ, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        server = subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while not _serves(ports["s3.port"], options):
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"seaweedfs did not start:\n{(home / 'log').read_text()[-3000:]}")
            time.sleep(0.2)
        yield options
    finally:
        server.kill()
        server.wait()
        for port in ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink()


def _serves(port, options):
    from pyarrow.fs import FileSystem

    try:
        socket.create_connection(("127.0.0.1", port), timeout=1).close()
        FileSystem.from_uri(f"s3://runs?{options}&allow_bucket_creation=true")[0].create_dir("runs")
        for _ in range(2):  # after its first write, a new master stalls the next for up to 15 s
            Folder(f"s3://runs?{options}").write("ready", b"1")
    except (OSError, RunFailed):
        return False
    return True


@pytest.fixture
def s3_uri(s3_options):
    """The URI of a folder that does not exist yet. Its keys are in the environment."""
    return f"s3://runs/{uuid.uuid4().hex}?{s3_options}"


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    """A `Folder` that does not exist yet, once of each kind."""
    return Folder(tmp_path / "run" if request.param == "local" else request.getfixturevalue("s3_uri"))
