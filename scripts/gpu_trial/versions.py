"""Stage 1: which software and hardware the trial meets."""

import importlib.metadata
import os
import platform
import shutil
import subprocess

import psutil
import torch

from chatflow.records.version import own_version
from scripts.gpu_trial.device import describe_device
from scripts.gpu_trial.trial import ROOT, Trial, require

_NEEDED = ("torch", "transformers", "accelerate", "deepspeed", "pydantic", "peft")
_OPTIONAL = ("triton", "pytest", "ray", "vllm")


def versions(trial: Trial) -> str:
    packages = {name: _installed(name) for name in (*_NEEDED, *_OPTIONAL)}
    software = {
        "chatflow": own_version(),
        "commit": _first_line("git", "describe", "--always", "--dirty"),
        "python": platform.python_version(),
        **packages,
        "cuda": torch.version.cuda,
        "driver": _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
    }
    host = {
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "free_disk_bytes": shutil.disk_usage(trial.folder).free,
    }
    trial.record(software=software, host=host)
    print(", ".join(f"{name} {version or 'absent'}" for name, version in software.items()))
    device = describe_device(trial.device)
    trial.record(device=device)
    absent = [name for name in _NEEDED if not packages[name]]
    require(not absent, f"later stages need {', '.join(absent)}, which pip can install")
    stack = ", ".join(f"{name} {software[name]}" for name in ("python", "torch", "transformers", "deepspeed"))
    return f"{device['name']} with {device['memory_bytes'] / 1e9:.0f} GB; {stack}"


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _first_line(*command: str) -> str | None:
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        return None
