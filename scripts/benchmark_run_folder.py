"""Times a resume and `chatflow report` at step 1,000 and at step 10,000, in folders of simulated steps.

    python -m scripts.benchmark_run_folder build PLACE
    python -m scripts.benchmark_run_folder measure PLACE

PLACE is a folder or an object store's URI. Each folder repeats one real step of PPO on tiny models. The commands run
in this process once it has imported everything, so the figures lack the start-up that both sizes share.
"""

import argparse
import io
import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

import chatflow as cf
from chatflow.cli.main import main as command
from chatflow.storage.checkpoints import Checkpoints
from chatflow.storage.folder import Folder
from chatflow.storage.jsonl import encode_rows
from chatflow.storage.sample_files import file_name
from scripts.harness.runs import Shelf, read_rows

SIZES, REPEATS = (1_000, 10_000), 3


def place_of(root: str, steps: int) -> str:
    path, mark, query = root.partition("?")
    return f"{path}/{steps}{mark}{query}"


def build(shelf: Shelf, root: str) -> None:
    real = shelf.folder / "real"
    (row,) = cf.run(shelf.ppo(real, steps=1), local=True)
    tasks = [task for task in read_rows(real / "tasks.jsonl") if task["kind"] != "export"]
    seconds = tasks[-1]["end"] - tasks[0]["start"]
    samples = (real / "samples" / file_name(1, "")).read_bytes()
    manifest = json.loads((real / "checkpoints/step-1/manifest.json").read_text())

    def tasks_of(step: int) -> bytes:
        late = step * seconds
        return encode_rows(
            task | {"step": step, "start": task["start"] + late, "end": task["end"] + late} for task in tasks
        )

    def write(folder: Folder, last: int) -> None:
        steps = range(1, last + 1)
        for name in ("config.yaml", "graph.json"):
            folder.write(name, (real / name).read_bytes())
        status = json.loads((real / "run.json").read_text()) | {"finished_step": None, "committed_step": last}
        folder.write("run.json", json.dumps(status).encode())
        folder.write("metrics.jsonl", encode_rows(row | {"step": step} for step in steps))
        folder.write("tasks.jsonl", b"".join(map(tasks_of, steps)))
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda step: folder.write(f"samples/{file_name(step, '')}", samples), steps))
        checkpoints = Checkpoints(folder, keep=2)
        attempt, files = checkpoints.begin(last), dict[str, Any]()
        for path, record in manifest["files"].items():
            attempt.write(path, (real / "checkpoints/step-1" / path).read_bytes())
            model, _, name = path.partition("/")
            files.setdefault(model, {})[name] = record
        checkpoints.commit(last, attempt, files, manifest["state"])

    for size in SIZES:
        write(Folder(place_of(root, size)), size)


def measure(shelf: Shelf, root: str) -> None:
    def timed(action: Callable[[], object]) -> float:
        start = time.perf_counter()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            action()
        return time.perf_counter() - start

    def report(place: str) -> float:
        return timed(lambda: command(["report", place, "-o", str(shelf.folder / "report.html")]))

    def resume(place: str) -> tuple[float, float]:
        """The seconds until its one step begins, and those of the whole call."""
        folder, start = Folder(place), time.time()
        step = json.loads(folder.read("run.json"))["committed_step"] + 1
        seconds = timed(lambda: cf.run(shelf.ppo(place, steps=step), local=True))
        last = map(json.loads, folder.read("tasks.jsonl").rsplit(b"\n", 40)[1:-1])
        return min(task["start"] for task in last if task["step"] == step) - start, seconds

    timed(lambda: cf.run(shelf.ppo(shelf.folder / "warm", steps=1), local=True))
    print("steps  tasks.jsonl  report  first step  whole resume")
    for size in SIZES:
        place = place_of(root, size)
        reported = median(report(place) for _ in range(REPEATS))
        first, whole = map(median, zip(*(resume(place) for _ in range(REPEATS)), strict=True))
        megabytes = Folder(place).size("tasks.jsonl") / 1e6
        print(f"{size:5}  {megabytes:8.1f} MB  {reported:4.2f} s  {first:8.2f} s  {whole:10.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("build", "measure"))
    parser.add_argument("place")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (build if arguments.action == "build" else measure)(Shelf(Path(scratch)), arguments.place)


if __name__ == "__main__":
    main()
