"""`chatflow verify`: checks a config's flow, models and layout against a plain reference, and shows the verdict."""

import argparse
import json
import sys
import textwrap
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stdout
from typing import Any

from chatflow.cli.display import messages, table_lines, warn
from chatflow.records.errors import RunFailed
from chatflow.records.text import as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--layers", type=int, metavar="N", help="cut every model to its first N layers")
    parser.add_argument("--scratch", metavar="DIR", help="where to make the temporary folder, which all nodes share")


def execute(args: argparse.Namespace) -> None:
    from chatflow.cli.config_source import named_config
    from chatflow.runtime.allocator import collecting_seldom

    config = named_config(args.config, args.overrides)
    given = {override.partition("=")[0].strip() for override in args.overrides}
    # What the user's code prints must not spoil the JSON.
    with messages(), redirect_stdout(sys.stderr) if args.json else nullcontext():
        with collecting_seldom():
            from chatflow.compiler.preflight import preflight
            from chatflow.verify.run import verify_job

            job = preflight(config)
        warn(*job.warnings)
        summary = verify_job(job, local=args.local, given=given, layers=args.layers, scratch=args.scratch).summary()
    print(json.dumps(summary, indent=2) if args.json else as_text(_describe(summary)))
    if summary["first_difference"]:
        raise RunFailed(f"{summary['first_difference']} is the first node that differs. {summary['likely_causes']}")


def _describe(summary: Mapping[str, Any]) -> str:
    table = [("node", "compared", "difference", "tolerance", "")]
    for row in summary["nodes"]:
        figures = ("", "", "")
        if row["compared"]:
            difference = "unequal" if row["difference"] is None else f"{row['difference']:.2g}"
            figures = row["compared"], difference, f"{row['tolerance']:.2g}"
        status = f"differs in step {row['step']}" if row["status"] == "differs" else row["status"]
        table.append((row["name"], *figures, status))
    notes = [textwrap.fill(note, 120) for note in summary["notes"]]
    verdict = [] if summary["first_difference"] else ["No node differs."]
    return "\n".join(["", *table_lines(table), "", *notes, *verdict])
