"""What `verify` finds: comparisons, and the verdict that they add up to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Status = Literal["agrees", "not repeatable", "differs"]


@dataclass(frozen=True)
class Comparison:
    """One thing that the run and the reference both computed."""

    what: str
    difference: float
    tolerance: float
    causes: str
    """The likely ones, should it differ."""
    repeatable: bool = True
    note: str | None = None

    @property
    def status(self) -> Status:
        return "agrees" if self.difference <= self.tolerance else "differs" if self.repeatable else "not repeatable"


@dataclass(frozen=True)
class Finding:
    """One comparison, with the step and the node that it was made for."""

    step: int
    node: str
    comparison: Comparison


@dataclass(frozen=True)
class Verdict:
    """The result of `chatflow verify`: all its findings, from which it names the first node that differs."""

    nodes: Sequence[str]
    """In the flow's order."""
    findings: Sequence[Finding]
    """In the order in which the run made them, in which a cause comes before its effects."""
    notes: Sequence[str]

    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        first = next((each for each in self.findings if each.comparison.status == "differs"), None)
        own_notes = (f"{each.node}: {each.comparison.note}" for each in self.findings if each.comparison.note)
        return {
            "first_difference": first.node if first else None,
            "likely_causes": first.comparison.causes if first else None,
            "nodes": [self._row(node) for node in self.nodes],
            "notes": [*self.notes, *dict.fromkeys(own_notes)],
        }

    def _row(self, node: str) -> dict[str, Any]:
        """A node's first difference, or else what came nearest to being one."""
        own = [each for each in self.findings if each.node == node]
        if not own:
            return {"name": node, "status": "no rows"} | dict.fromkeys(("step", "compared", "difference", "tolerance"))
        differing = [each for each in own if each.comparison.status == "differs"]
        shown = differing[0] if differing else max(own, key=_share_of_tolerance)
        comparison = shown.comparison
        return {
            "name": node,
            "status": comparison.status,
            "step": shown.step,
            "compared": comparison.what,
            "difference": comparison.difference if math.isfinite(comparison.difference) else None,
            "tolerance": comparison.tolerance,
        }


def _share_of_tolerance(finding: Finding) -> float:
    return finding.comparison.difference / (finding.comparison.tolerance or 1)
