"""Runs `chatflow verify` on a config, and reads what it prints."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import yaml

from chatflow.cli.main import main


def verify(config, folder, *arguments, local=True):
    """The JSON verdict. `config` is a file, or a mapping that is written into `folder`."""
    if isinstance(config, dict):
        (path := Path(folder, "verified.yaml")).write_text(yaml.safe_dump(config))
        config = path
    # The tests' shared Ray stands for an embedded one, so that the reference needs no process of its own.
    with redirect_stdout(io.StringIO()) as output, patch("chatflow.verify.run.joins_cluster", lambda: False):
        status = main(["verify", str(config), "--json", *arguments, *["--local"] * local])
    verdict = json.loads(output.getvalue())
    assert status == (verdict["first_difference"] is not None)
    return verdict


def row(verdict, name):
    return next(each for each in verdict["nodes"] if each["name"] == name)


def assert_agrees(verdict):
    print(*map(json.dumps, verdict["nodes"]), sep="\n")  # with `pytest -s`, for the figures of the docs
    assert [each for each in verdict["nodes"] if each["status"] != "agrees"] == []
    assert verdict["nodes"] and verdict["first_difference"] is None


def with_flow(config, folder, code):
    """`config` with the `compute_flow` of this code, which every worker imports too."""
    header = "import torch\nimport chatflow as cf\nfrom chatflow import losses, ops\n"
    Path(folder, "flow.py").write_text(header + code)
    return config | {"compute_flow": f"{folder}/flow.py:compute_flow", "params": {}}
