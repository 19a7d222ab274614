"""`chatflow plan`. What it needs is imported only when it runs."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from chatflow.cli.display import messages, warn
from chatflow.config.scrubbing import scrub
from chatflow.records.errors import Refused

_MAX_COUNT = 4096  # of --nodes, and of --devices-per-node


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, _number(int, _MAX_COUNT)
    add("--device", required=True, metavar="NAME", help="a100-80gb, h100-80gb, h200, local, or a YAML file")
    add("--nodes", type=count, metavar="N", help="default: enough for the config's pools, or 1")
    add("--devices-per-node", type=count, metavar="M", help="default: 8, or what this machine has")
    add("--as-is", action="store_true", help="only predict the config's own placement")
    add("-o", "--output", type=Path, metavar="FILE", help="write the planned config")
    add("--json", action="store_true", help="print JSON")
    add("--trace", type=Path, metavar="FILE", help="write the simulated steps, in the format of a run's trace.json")
    add("--calibrate", metavar="RUN_DIR", help="take call times and completion lengths from a run on such devices")
    add("--seconds", type=_number(float, math.inf), default=10.0, help="the search's time limit; default: 10")
    add("--profile", action="store_true", help="measure the local device again, although it is cached")


def _number(kind: Callable[[str], float], most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError("must be above 0" + (f" and at most {most}" if most < math.inf else ""))
        return value

    return number


def execute(args: argparse.Namespace) -> None:
    from chatflow.cli.config_source import named_config
    from chatflow.config.bounds import MAX_DEVICES
    from chatflow.config.load import dump_config
    from chatflow.config.redaction import redacted, secret_keys
    from chatflow.planner.devices import data_sheet

    if (args.nodes or 1) * (args.devices_per_node or 8) > MAX_DEVICES:
        raise Refused(f"--nodes: times --devices-per-node, this is over the limit of {MAX_DEVICES:,} devices; lower it")
    config = named_config(args.config, args.overrides, needs_secrets=False)
    if args.device != "local":
        data_sheet(args.device)  # a mistyped name is refused without waiting for torch
    for flag, path in (("-o", args.output), ("--trace", args.trace)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise Refused(f"{flag}: cannot write {path}; name a file in a folder that exists")
    from chatflow.cli.plan_display import describe, summarise
    from chatflow.compiler.preflight import preflight
    from chatflow.planner.planning import Planning
    from chatflow.report.timeline import chrome_trace

    with redirect_stdout(sys.stderr), messages():  # notices, and what the user's files print, must not spoil the JSON
        job = preflight(config)
        planning = Planning(job, args.device, args.nodes, args.devices_per_node, args.profile)
        calibration = planning.calibrate(args.calibrate) if args.calibrate else None
        outcome = planning.predict(args.seconds) if args.as_is else planning.search(args.seconds)
    best = outcome.best
    if args.output:
        # The checks fill in the prompt limit and pin each hub model's revision. The file keeps both as the user wrote
        # them, so that they still follow a later change of the model or of max_new_tokens.
        models = {
            name: model.model_copy(update={"revision": config.models[name].revision})
            for name, model in best.config.models.items()
        }
        planned = best.config.model_copy(update={"data": config.data, "models": models})
        _write("-o", args.output, dump_config(redacted(planned)).encode())
        for key in secret_keys(config):
            warn(f"{key}: {args.output} has this secret masked; pass it to the run, or write ${{env:NAME}} for it")
    if args.trace:
        _write("--trace", args.trace, b"".join(chrome_trace(best.events)))
    summary = summarise(outcome, calibration, [scrub(warning) for warning in job.warnings])
    warn(*summary["warnings"])
    print(json.dumps(summary, indent=2) if args.json else describe(summary, best))
    if not args.json and not args.as_is:
        wrote = f"Wrote {args.output}. Its output_dir is unchanged, so it resumes a run that is there."
        print(wrote if args.output else "Add -o FILE to write this plan as a config.")


def _write(flag: str, path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise Refused(f"{flag}: cannot write {path}: {error.strerror}; name another file") from None
