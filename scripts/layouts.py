"""Checks that a layout changes no result, or measures what each rank holds. Run it from the repository's root.

python -m scripts.layouts [RUN ...]   # three steps of PPO on Ray in every layout, against `local=True`
python -m scripts.layouts --memory    # bytes on each rank of SmolLM2-135M
"""

import argparse
import contextlib
import io
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import torch

import chatflow as cf
from chatflow.runtime.ray.embedded import embedded
from scripts.harness.driven_roles import DrivenRole
from scripts.harness.ranks import run_ranks
from scripts.harness.runs import Shelf, samples, weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-4
SMALL, LARGE = 16, 2048  # micro_batch_tokens: about one row, and all rows
# The actor's and the critic's layout, as (dp, tp, pp, zero, micro_batch_tokens).
RUNS = {
    "tp": ((1, 2, 1, 0, SMALL), (1, 1, 2, 0, SMALL)),
    "pp": ((1, 1, 2, 0, SMALL), (1, 2, 1, 0, LARGE)),
    "tp-dp": ((2, 2, 1, 3, SMALL), (1, 2, 2, 0, SMALL)),
    "tp-pp": ((1, 2, 2, 0, SMALL), (2, 1, 2, 1, SMALL)),
    "dp1": ((1, 1, 1, 3, SMALL), (1, 1, 1, 1, SMALL)),
    "dp2-low": ((2, 1, 1, 0, SMALL), (2, 1, 1, 1, LARGE)),
    "dp2-high": ((2, 1, 1, 2, LARGE), (2, 1, 1, 3, SMALL)),
    "dp3-low": ((3, 1, 1, 1, SMALL), (3, 1, 1, 0, LARGE)),
    "dp3-high": ((3, 1, 1, 3, LARGE), (3, 1, 1, 2, SMALL)),
}
# As (dp, tp, pp, zero). Only a model with ZeRO is trained, by SGD.
MEMORY = [(1, 1, 1, 0), (1, 3, 1, 0), (1, 1, 2, 0), (1, 1, 3, 0), (1, 3, 2, 0), (3, 1, 1, 3), (2, 3, 1, 3)]


def settings(dp, tp, pp, zero, tokens):
    return {"devices": [0, dp * tp * pp], "parallel": {"tp": tp, "pp": pp, "zero": zero}, "micro_batch_tokens": tokens}


def train(shelf, folder, models=None, **changes):
    clipped = {"optimizer": {"max_grad_norm": 1.0}}
    reward = {"path": None, "label": None, "functions": [shelf.letters]}
    given = {"actor": clipped, "critic": clipped, "reward": reward}
    given |= {name: given.get(name, {}) | layout for name, layout in (models or {}).items()}
    config = shelf.ppo(folder, steps=3, params={"mini_batches": 2}, models=given, **changes)
    with contextlib.redirect_stdout(io.StringIO()):
        cf.run(config, local=models is None)


def error(before, ours, expected):
    """The difference between two updates, as a share of the expected one."""
    update = torch.cat([(expected[name] - before.get(name, 0)).flatten() for name in expected])
    return float(torch.cat([(ours[name] - expected[name]).flatten() for name in expected]).norm() / update.norm())


def compare(names, folder):
    shelf, passed = Shelf(folder / "shelf"), True
    train(shelf, folder / "local")
    print("| Run | Model | dp | tp | pp | ZeRO | Micro-batch | Same samples | Error in the update |")
    with embedded(num_cpus=8, num_gpus=0):
        for name in names:
            layouts = dict(zip(("actor", "critic"), RUNS[name], strict=True))
            models = {model: settings(*layout) for model, layout in layouts.items()} | {"ref": {"devices": [0, 1]}}
            devices = max(model["devices"][1] for model in models.values())
            train(shelf, folder / name, models, pools={"main": {"devices": devices}})
            ours, theirs = ([row["completion_ids"] for row in samples(folder / run)] for run in (name, "local"))
            for model, layout in layouts.items():
                off = error(weights(shelf.lm), *(weights(folder / run / "export" / model) for run in (name, "local")))
                passed &= ours == theirs and off <= TOLERANCE
                print("", name, model, *layout, ours == theirs, f"{off:.1e}", "", sep=" | ", flush=True)
    return passed


def load(mesh, zero):
    """This rank's parameter bytes, and the most private memory that loading added at any time."""
    process, loaded = psutil.Process(), threading.Event()

    def private():
        memory = process.memory_info()
        return memory.rss - memory.shared  # mapped files are the page cache's

    def watch():
        while not loaded.wait(0.005):
            readings.append(private())

    readings = [private()]
    threading.Thread(target=watch, daemon=True).start()
    trained = {"optimizer": {"name": "sgd", "lr": 0.1}, "parallel": {"zero": zero}} if zero else {}
    module = DrivenRole(mesh, "policy", MODEL, **trained).role.model.network
    readings.append(private())
    loaded.set()
    storages = [getattr(parameter, "ds_tensor", parameter).untyped_storage() for parameter in module.parameters()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()), max(readings) - readings[0]


def measure():
    print("| dp | tp | pp | ZeRO | Parameters on each rank, MB | Peak while loading, MB |")
    for dp, tp, pp, zero in MEMORY:
        held, peaks = zip(*run_ranks(load, dp * tp * pp, zero, tp=tp, pp=pp, timeout=300), strict=True)
        sizes = ", ".join(f"{size / 1e6:.0f}" for size in held)
        print("", dp, tp, pp, zero, sizes, f"{max(peaks) / 1e6:.0f}", "", sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"any of {', '.join(RUNS)}; default: all")
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.runs) - set(RUNS):
        parser.error(f"there is no run {min(unknown)}; choose from {', '.join(RUNS)}")
    torch.set_num_threads(1)
    if arguments.memory:
        measure()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(not compare(arguments.runs or RUNS, Path(scratch)))
