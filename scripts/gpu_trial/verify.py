"""Stage 2: `chatflow verify` compares GRPO and PPO in bfloat16 with a plain float32 reference."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from scripts.gpu_trial.configs import write_config
from scripts.gpu_trial.supervisor import describe_exit
from scripts.gpu_trial.trial import Failed, Trial, require
from scripts.gpu_trial.workloads import HYBRID, LLAMA, QWEN, Workload, sized


def grpo(trial: Trial) -> str:
    return _verify(trial, QWEN, "grpo")


def ppo(trial: Trial) -> str:
    return _verify(trial, QWEN, "ppo")


def lora(trial: Trial) -> str:
    return _verify(trial, LLAMA, "grpo")


def hybrid(trial: Trial) -> str:
    return _verify(trial, HYBRID, "grpo")


def _verify(trial: Trial, workload: Workload, flow: str) -> str:
    workload = sized(workload, trial.small)
    return verify_config(trial, write_config(trial, workload, flow, steps=2), flow, workload.name)


def verify_config(trial: Trial, config: Path, flow: str, model: str) -> str:
    command = [sys.executable, "-m", "chatflow", "verify", str(config), "--local", "--json"]
    trial.record(model=model, command=shlex.join(command))
    print(shlex.join(command))
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    try:
        report = json.loads(done.stdout)
    except ValueError:
        print(done.stdout, end="")
        raise Failed(f"chatflow verify {describe_exit(done.returncode)}, and printed no report") from None
    trial.record(verify=report)
    nodes = {node["name"]: _describe(node) for node in report["nodes"]}
    print(*nodes.values(), *report["notes"], sep="\n")
    first = report["first_difference"]
    require(first is None, f"{flow} on {model} first differs at {nodes.get(first, first)}")
    require(done.returncode == 0, f"chatflow verify {describe_exit(done.returncode)}")
    require(nodes, "chatflow verify compared nothing")
    return f"{flow} on {model}: none of {len(nodes)} nodes differs"


def _describe(node: dict[str, Any]) -> str:
    figures = [f"{key} {node[key]:.2g}" for key in ("difference", "tolerance") if node.get(key) is not None]
    return f"{node['name']}: {', '.join([node['status'], *figures])}"
