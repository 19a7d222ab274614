"""What a stage is given, and how it reports."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
RESULT = "result.json"


class Failed(Exception):
    """The error that a stage raises when a check does not hold."""


class Skipped(Exception):
    """The error that a stage raises when it can check nothing on this machine."""


@dataclass
class Trial:
    """One stage's view of the trial: where it works, at which size, and what it has measured so far."""

    folder: Path  # the stage's own, which starts empty
    small: bool
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def device(self) -> str:
        return "cpu" if self.small else "cuda"

    @property
    def models(self) -> Path:
        """The folder of the models, which all stages share."""
        return self.folder.parent / "models"

    def record(self, **figures: Any) -> None:
        """Stores figures at once, so that they outlive a crash later in the stage."""
        self.figures |= figures
        write_json(self.folder / RESULT, {"figures": self.figures})

    def finish(self, status: str, summary: str) -> None:
        write_json(self.folder / RESULT, {"figures": self.figures, "status": status, "summary": summary})


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


def write_json(path: Path, value: Any) -> None:
    """Replaces the file in one step, so that a kill never leaves half of one."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(value, indent=2) + "\n")
    draft.replace(path)
