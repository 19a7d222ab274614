"""Profiles a step of each workload of benchmark.py in one process, and prints where each call's time goes.

    python scripts/profile_workloads.py [WORKLOAD ...]

The profiler adds time to every operator, so it makes the shares of the large ones somewhat too low.
"""

import gzip
import io
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from grpo_workloads import WORKLOADS

import chatflow as cf

STEP = 2  # the first warms up
CALLS = ("actor.generate", "ref.logprobs", "actor.train")
# None of these operators calls another of them.
PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise", "mkldnn::_convolution_pointwise"}
ATTENTION = {f"aten::_scaled_dot_product_flash_attention_for_cpu{suffix}" for suffix in ("", "_backward")}
ATTENTION |= {"aten::bmm", "aten::embedding_bag"}  # of a decode step


def shares(profile):
    """Of the time from the first operator to the last."""
    events = json.loads(gzip.decompress(profile.read_bytes()))["traceEvents"]
    operators = [event for event in events if event.get("cat") == "cpu_op"]
    whole = max(each["ts"] + each["dur"] for each in operators) - min(each["ts"] for each in operators)
    return [sum(each["dur"] for each in operators if each["name"] in kind) / whole for kind in (PRODUCTS, ATTENTION)]


def profile_workload(name, folder):
    settings = {"output_dir": str(folder / "run"), "checkpoint": {"every": None}, "debug": {"profile_steps": [STEP]}}
    (folder / "config.yaml").write_text(json.dumps(WORKLOADS[name].config(STEP, 0, folder) | settings))
    with redirect_stdout(io.StringIO()):
        cf.run(folder / "config.yaml", local=True)
    for call in CALLS:
        (profile,) = folder.glob(f"run/profiles/step-*/{call}/*.json.gz")
        print(name, call, *(f"{share:.0%}" for share in shares(profile)), sep=" | ", flush=True)


if __name__ == "__main__":
    print("Workload | Call | Products with weights | Attention's kernels")
    for name in sys.argv[1:] or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            profile_workload(name, Path(scratch))
