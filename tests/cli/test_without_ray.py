"""A stock PyTorch image has no Ray. Each command runs in a process in which importing it fails."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

from scripts.harness.runs import metrics
from tests.plans import saved

COMMANDS = """
import json, sys
sys.modules["ray"] = None
from chatflow.cli.main import main
print(json.dumps([main(arguments) for arguments in json.loads(sys.argv[1])]))
"""


def statuses_and_errors(*commands):
    done = subprocess.run([sys.executable, "-c", COMMANDS, json.dumps(commands)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_in_process_commands_work_and_the_others_are_refused_with_advice(shelf, tmp_path):
    config = saved(tmp_path, shelf.grpo(tmp_path / "run", steps=1))
    statuses, errors = statuses_and_errors(
        ["check", config],
        ["plan", config, "--device", "h200", "--devices-per-node", "1", "--seconds", "0.1"],
        ["run", config],
        ["kuberay", config, "--image", "chatflow"],
        ["run", config, "--local"],
    )
    assert statuses == [0, 0, 2, 2, 0]
    dependencies = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["dependencies"]
    (tested_ray,) = (requirement for requirement in dependencies if requirement.startswith("ray["))
    assert f'pip install "{tested_ray}", or add --local' in errors and "chatflow kuberay needs Ray" in errors
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1]
