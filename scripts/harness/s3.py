"""A real S3 server on the loopback: SeaweedFS."""

import contextlib
import json
import os
import socket
import subprocess
import time
from pathlib import Path
from unittest import mock

from chatflow.records.errors import RunFailed
from chatflow.runtime.ports import reserved_port
from chatflow.storage.folder import Folder

ACCESS_KEY, SECRET_KEY = "MADEUPACCESSKEY", "made/up+secret"


def options_for(port):
    """The query that points a URI at a server on this port."""
    return f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"


def made_up_keys():
    """An environment with no look-up of real keys: by default the AWS SDK asks the EC2 metadata address."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    made_up = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    return mock.patch.dict(os.environ, others | made_up, clear=True)


@contextlib.contextmanager
def running_s3(home):
    """Starts `weed` with the bucket `runs`, and gives its port. Call it inside `made_up_keys`."""
    keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (home / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = {name: reserved_port() for name in names}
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
    options = options_for(ports["s3.port"])
    with (home / "log").open("wb") as log:
        command = ["weed", "server", *(f"-{flag}={value}" for flag, value in flags.items())]
        # One volume at a time, in place of seven.
        environment = {**os.environ, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        server = subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while not _serves(ports["s3.port"], options):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"seaweedfs did not start:\n{(home / 'log').read_text()[-3000:]}")
            time.sleep(0.2)
        yield ports["s3.port"]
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
