"""A real S3 server on the loopback, as pytest fixtures."""

import shutil
import uuid

import pytest

from chatflow.storage.folder import Folder
from scripts.harness.s3 import made_up_keys, options_for, running_s3


@pytest.fixture(scope="session")
def s3_environment():
    with made_up_keys():
        yield


@pytest.fixture(scope="session")
def s3_options(s3_environment, tmp_path_factory):
    """The query that points a URI at a server with the bucket `runs`."""
    if not shutil.which("weed"):
        pytest.skip("needs seaweedfs's `weed` on PATH (conda-forge has it)")
    with running_s3(tmp_path_factory.mktemp("seaweedfs")) as port:
        yield options_for(port)


@pytest.fixture
def s3_uri(s3_options):
    """The URI of a folder that does not exist yet. Its keys are in the environment."""
    return f"s3://runs/{uuid.uuid4().hex}?{s3_options}"


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    """A `Folder` that does not exist yet, once of each kind."""
    return Folder(tmp_path / "run" if request.param == "local" else request.getfixturevalue("s3_uri"))
