"""Everything that the trial does differently on a GPU and on a CPU."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from chatflow.planner.devices import DATA_SHEETS
from scripts.gpu_trial.trial import Failed

# The data sheets are those of the SXM parts. The PCIe and NVL parts have other names, and lower peaks.
_DATA_SHEET_OF = {"NVIDIA A100-SXM4-80GB": "a100-80gb", "NVIDIA H100 80GB HBM3": "h100-80gb", "NVIDIA H200": "h200"}


def describe_device(device: str) -> dict[str, Any]:
    """The device's name and memory. It fails the stage if torch cannot use the device."""
    if device == "cpu":
        return {"name": "CPU", "memory_bytes": psutil.virtual_memory().total}
    try:
        properties = torch.cuda.get_device_properties(0)
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises the former
        raise Failed(f"torch {torch.__version__} can use no GPU here ({error}); --small needs none") from None
    return {
        "name": properties.name,
        "memory_bytes": properties.total_memory,
        "capability": f"{properties.major}.{properties.minor}",
        "count": torch.cuda.device_count(),
    }


def timed(device: str, action: Callable[[], object]) -> float:
    """The seconds that `action` takes, with the work that it queues on the device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - began


def peak_memory(device: str) -> dict[str, int]:
    """The most bytes that this process has held. On a CPU that is its resident set."""
    if device == "cpu":
        # getrusage would give the parent's peak where that is higher, because a new program inherits it.
        return {"peak_bytes": 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])}
    return {"peak_bytes": torch.cuda.max_memory_reserved(), "peak_tensor_bytes": torch.cuda.max_memory_allocated()}


def peak_rate(device: str) -> dict[str, Any]:
    """The device's bfloat16 TFLOP/s: by its data sheet if the planner has one, or else by a large matrix product."""
    size = 256 if device == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    seconds = [timed(device, lambda: left @ right) for _ in range(13)][3:]
    measured = 2 * size**3 / statistics.median(seconds) / 1e12
    sheet = _DATA_SHEET_OF.get(describe_device(device)["name"])
    return {
        "tflops": DATA_SHEETS[sheet].tflops if sheet else measured,
        "source": f"the data sheet of {sheet}" if sheet else f"a measured product of {size} x {size} matrices",
        "measured_tflops": measured,
    }
