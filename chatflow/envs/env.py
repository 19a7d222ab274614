"""`Env`, the other side of a multi-turn episode."""

from collections.abc import Callable, Sequence
from typing import Any


class Env:
    """An environment, which answers the model's turns in a multi-turn episode and gives it rewards.

    One is made for each sample of `generate(batch, env=...)`. Its methods and tools may be `async`.

    class Guess(cf.Env):
        def start(self, row):
            self.secret = row["number"]

        def step(self, text):
            if text.strip() == str(self.secret):
                return None, 1.0
            return "Try again.", 0.0
    """

    tools: Sequence[Callable[..., Any]] = ()
    """Functions that the model may call. A turn that calls any gets their results, and does not reach `step`."""
    seed: int
    """Set before `start`: the same for a prompt's samples in one step, and again after a resume."""

    def start(self, row: dict[str, Any]) -> Any:
        """Gets the data's row, with `sample_index`. Returns text or messages to replace its prompt, or None."""

    def step(self, text: str) -> Any:
        """Gets a turn of the model. Returns what the model reads next, or None to end, and the turn's reward."""
        return None, 0.0
