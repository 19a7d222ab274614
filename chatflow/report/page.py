"""Builds the report: one HTML page that holds its data, style and script, and may load nothing else."""

import base64
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from statistics import median
from string import Template
from typing import Any

from chatflow.config.addresses import without_credentials
from chatflow.report.bottlenecks import bottlenecks
from chatflow.report.comparison import Comparisons
from chatflow.report.comparison_section import comparison_section
from chatflow.report.curves import curves, lost_values
from chatflow.report.differences import differences, masked_keys
from chatflow.report.drawing import svg
from chatflow.report.excerpts import excerpts
from chatflow.report.stored import StoredRun, run_names
from chatflow.report.time_section import node_notes, time_section
from chatflow.report.timing import ACTIVITIES, measure
from chatflow.report.warnings import warnings

_SCRIPTS = (
    *("parts.js", "runs.js", "summary.js", "chart.js", "curves.js", "timeline.js", "timing.js"),
    *("sample.js", "samples.js", "comparison.js", "page.js"),
)


def page(runs: Sequence[StoredRun], comparisons: Comparisons | None = None) -> str:
    """The HTML. Python reduces the runs to one JSON object, from which the scripts draw the page in the browser."""

    def asset(name: str) -> str:
        return files("chatflow.report").joinpath(name).read_text("utf-8")

    data = {
        "activities": ACTIVITIES,
        "differences": differences(runs),
        "masked": masked_keys(runs),
        "comparison": comparison_section(comparisons) if comparisons else None,
        "runs": [{"name": name, **_describe(run)} for name, run in zip(run_names(runs), runs, strict=True)],
    }
    text = json.dumps(data, separators=(",", ":"), allow_nan=False, ensure_ascii=False)
    script = "".join(map(asset, _SCRIPTS))
    return Template(asset("page.html")).substitute(
        style=asset("drawing.css") + asset("page.css"),
        # Without a "<", no text in the data can end the element that holds it. A path may have lone surrogates.
        data=text.replace("<", r"\u003c").encode(errors="backslashreplace").decode(),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _describe(run: StoredRun) -> dict[str, Any]:
    timing, steps, fork = measure(run.tasks), run.settings.get("steps"), run.forked_from
    _, seconds = run.column("step_seconds")
    return {
        "flow": os.path.basename(str(run.settings.get("compute_flow") or "")),
        "step": run.last_step,
        "steps": steps if isinstance(steps, int) else None,
        "finished": run.finished,
        "stop_reason": run.stopped and run.stopped.reason,
        "forked_from": fork and {"run": without_credentials(fork.run), "step": fork.step},
        "step_seconds": median(seconds) if seconds else None,
        "lost_values": [asdict(finding) for finding in lost_values(run)],
        "warnings": [asdict(finding) for finding in warnings(run)],
        "bottlenecks": [asdict(finding) for finding in bottlenecks(run, timing)] if timing else [],
        **curves(run),
        "timing": timing and time_section(timing),
        "graph": svg(run.boxes, node_notes(timing.tasks) if timing else None) if run.boxes else None,
        "samples": excerpts(run),
    }
