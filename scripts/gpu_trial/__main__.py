"""Tries chatflow on this machine's first GPU. It needs no network, Ray or model files. See docs/first-run.md."""

import argparse
import json
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from scripts.gpu_trial.stages import STAGES, Stage
from scripts.gpu_trial.supervisor import run_stage
from scripts.gpu_trial.trial import write_json


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_trial", description=__doc__, allow_abbrev=False)
    add, names = parser.add_argument, [*sorted({str(stage.number) for stage in STAGES}), *(s.name for s in STAGES)]
    add("--stages", nargs="+", choices=names, metavar="STAGE", help=f"only these, of: {', '.join(names)}")
    add("--small", action="store_true", help="run on the CPU, with tiny models")
    add("-o", "--output", type=Path, default=Path("runs/gpu-trial.json"), metavar="FILE", help="default: %(default)s")
    add("--work", type=Path, metavar="DIR", help="keep models and runs here, and not in a temporary folder")
    add("--limit", type=float, metavar="SECONDS", help="the time limit of every stage, instead of its own")
    return parser


def run_stages(stages: Sequence[Stage], work: Path, output: Path, small: bool, limit: float | None) -> int:
    """Runs every stage, whatever became of the earlier ones, and returns the exit status."""
    began = time.monotonic()
    results: list[dict[str, Any]] = [{"stage": s.number, "name": s.name, "status": "not run"} for s in stages]
    report = {"started": datetime.now(UTC).isoformat(timespec="seconds"), "small": small, "stages": results}
    write_json(output, report | {"passed": False, "seconds": 0})
    for stage, result in zip(stages, results, strict=True):
        print(f"Stage {stage.number}, {stage.name}", flush=True)
        result |= asdict(run_stage(stage, work, small, limit or stage.limit_seconds))
        print(_line(result), end="\n\n", flush=True)
        passed = all(each["status"] in ("passed", "skipped") for each in results)
        write_json(output, report | {"passed": passed, "seconds": round(time.monotonic() - began, 1)})
    counts = {status: sum(each["status"] == status for each in results) for status in ("passed", "failed", "skipped")}
    print("Summary" + (" (tiny models on a CPU, which say nothing of a GPU)" if small else ""))
    print(*map(_line, results), sep="\n")
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"{tally} in {time.monotonic() - began:.0f} s. The figures are in {output}", flush=True)
    return 1 if counts["failed"] else 0


def _line(result: dict[str, Any]) -> str:
    head = "{stage} {name:<13} {status:<7} {seconds:4.0f} s  ".format(**result)
    return head + str(result["summary"]).replace("\n", "\n" + " " * len(head))


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.limit is not None and not args.limit > 0:
        parser.error("--limit: must be above 0")
    try:
        for folder in filter(None, (args.output.parent, args.work)):
            folder.mkdir(parents=True, exist_ok=True)
        args.output.write_text(json.dumps({}))
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}")
    stages = [s for s in STAGES if not args.stages or {str(s.number), s.name} & set(args.stages)]
    with nullcontext(args.work) if args.work else TemporaryDirectory(prefix="gpu-trial-") as work:
        return run_stages(stages, Path(work).resolve(), args.output, args.small, args.limit)


if __name__ == "__main__":
    # Leaving by an exception ends the running stage's processes, and removes the temporary models.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("The trial was stopped by a signal."))
    sys.exit(main())
