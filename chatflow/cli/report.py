"""`chatflow report`, and the summary that ends a run."""

import argparse
import logging
import os
import shlex
from pathlib import Path

from chatflow.cli.display import messages
from chatflow.config.addresses import is_uri, without_credentials
from chatflow.records.errors import ChatflowError, Refused, RunFailed
from chatflow.records.text import as_text

_log = logging.getLogger("chatflow")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN_DIR", help="a run's output_dir; further runs are compared with the first"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=_local_file, help="default: report.html in the first RUN_DIR"
    )


def _local_file(text: str) -> Path:
    if is_uri(text):  # as a path, it would make a local folder with a name such as "s3:"
        raise argparse.ArgumentTypeError("name a local file. Without -o, the page is written into the run's folder")
    return Path(text)


def execute(args: argparse.Namespace) -> None:
    from chatflow.report.comparison import compare
    from chatflow.report.comparison_section import comparison_lines
    from chatflow.report.page import page
    from chatflow.report.stored import read_run
    from chatflow.storage.folder import Folder

    if file := next(filter(os.path.isfile, args.runs), None):
        raise Refused(f"{file} is a file; name a run's folder, which is the output_dir of its config")
    folders = list(dict.fromkeys(map(Folder, args.runs)))
    try:
        with messages():
            runs = [read_run(folder) for folder in folders]
            comparisons = compare(runs) if len(runs) > 1 else None
            html = page(runs, comparisons)
    except RunFailed as error:
        raise Refused(str(error)) from None
    target, name = (Folder(args.output.parent), args.output.name) if args.output else (folders[0], "report.html")
    try:
        target.write(name, html.encode())
    except RunFailed as error:
        raise RunFailed(f"{error}, or name another file with -o") from None
    for line in comparison_lines(comparisons) if comparisons else ():
        print(as_text(line))
    print(as_text(f"Wrote {target / name}"))


def summarise_run(output_dir: str, metrics: list[dict[str, float | None]]) -> None:
    """Logs what limited the run, and its warnings. A run that has ended does not fail over its summary."""
    from chatflow.report.bottlenecks import bottlenecks
    from chatflow.report.logs import silently
    from chatflow.report.stored import read_run
    from chatflow.report.timing import measure
    from chatflow.report.warnings import warnings
    from chatflow.storage.folder import Folder

    try:
        run = read_run(Folder(output_dir), silently, metrics)  # the job has reported what is damaged
    except ChatflowError as error:
        _log.warning("there is no summary: %s", error)
        return
    timing = measure(run.tasks)
    for finding in bottlenecks(run, timing) if timing else ():
        _log.info("%s\n  %s", finding.headline, finding.advice)
    for finding in warnings(run):
        _log.warning("%s\n  %s", finding.headline, finding.advice)
    _log.info("For curves, timeline and samples: chatflow report %s", shlex.quote(without_credentials(output_dir)))
