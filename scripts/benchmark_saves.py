"""Measures what a save adds to a step, on storage that is slowed until a save takes as long as a step.

    OMP_NUM_THREADS=1 python -m scripts.benchmark_saves

It runs GRPO with AdamW in this process. The slow storage is simulated: each file of a checkpoint takes its share of a
step's time. One run saves every fourth step, so that steps with and without a save take turns and see the same machine.
All that the three steps from a save on take beyond the fourth counts as the save's. Further pairs of runs save in no
step and in every step, where the storage is never free and so sets the pace.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest import mock

import chatflow as cf
from chatflow.storage import disk
from chatflow.storage.folder import Folder
from scripts.harness.runs import Shelf
from scripts.harness.tiny import save_tiny_lm

SHAPE = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3, "head_dim": 48}
WARM_UP, STEPS, SAVES = 4, 8, 30
LIMIT = 1.15


def slowed(bytes_a_second: float) -> Any:
    write = disk.replace_file_by_blocks

    def slow_write(target: Path, blocks: Iterable[bytes | memoryview]) -> None:
        start = time.monotonic()
        write(target, blocks)
        if "checkpoints" in target.parts:
            time.sleep(max(start + target.stat().st_size / bytes_a_second - time.monotonic(), 0))

    return mock.patch.object(disk, "replace_file_by_blocks", slow_write)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how many pairs of runs are timed")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        shelf = Shelf(scratch)
        model = save_tiny_lm(Path(scratch, "model"), **SHAPE)

        def run(name: str, every: int, steps: int = STEPS) -> list[dict[str, Any]]:
            """The rows after the warm-up, without the last step's."""
            models = {"actor": {"path": model, "optimizer": {"name": "adamw", "lr": 1e-6}}, "ref": {"path": model}}
            settings = {"params": {"samples_per_prompt": 6}, "sampling": {"max_new_tokens": 32, "stop_ids": None}}
            config = shelf.grpo(Path(scratch, name), steps=WARM_UP + steps + 1, models=models, **settings)
            with redirect_stdout(io.StringIO()):
                return list(cf.run(config | {"checkpoint": {"every": every}}, local=True)[WARM_UP:-1])

        ratios, report = [], []
        for index in range(rounds):
            plain = fmean(row["step_seconds"] for row in run(f"plain-{index}", 1000))
            size = sum(Folder(Path(scratch, f"plain-{index}/checkpoints")).sizes().values())
            with slowed(size / plain):
                saving = fmean(row["step_seconds"] for row in run(f"saving-{index}", 1))
            ratios.append(saving / plain)
            report.append(f"A step takes {plain:.3f} s, and {saving:.3f} s with a save: {ratios[-1]:.3f} times as long")
        with slowed(size / plain):
            seconds = [row["step_seconds"] for row in run("turns", 4, 4 * SAVES + 3)][3:]  # from a step that saves on
    print(*report, f"With a save of {size / 1e6:.0f} MB in every step, the median is {median(ratios):.3f}.", sep="\n")
    turns = [seconds[first : first + 4] for first in range(0, len(seconds), 4)]
    saving, whole = (median(sum(turn[:count]) / turn[3] - count + 1 for turn in turns) for count in (1, 3))
    print(f"With a save in every fourth step, a step without one takes {median(turn[3] for turn in turns):.3f} s.")
    print(f"The step that saves takes {saving:.3f} times as long, and {whole:.3f} with all that the write then costs.")
    return int(max(saving, whole) > LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
