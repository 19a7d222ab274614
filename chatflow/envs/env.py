"""`Env`, the other side of a multi-turn episode."""

from collections.abc import Sequence
from typing import Any


class Env:
    """An environment, which answers the model's turns in a multi-turn episode and gives it rewards.

    One is made for each sample of `generate(batch, env=...)`. Its methods and tools may be `async`. Those that are
    not, and its constructor, all run on one thread.

    class Guess(cf.Env):
        def start(self, row):
            self.secret = row["number"]

        def step(self, text):
            if text.strip() == str(self.secret):
                return None, 1.0
            return "Try again.", 0.0
    """

    tools: Sequence[Any] = ()
    """What the model may call: functions, `cf.Tool`s and `cf.MCP` servers. A turn that calls any gets their results,
    and does not reach `step`."""
    seed: int
    """Set before `start`: the same for a prompt's samples in one step, and again after a resume."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Keeps `Env.close`, which does nothing, from hiding that of a base class that is listed after `Env`."""
        super().__init_subclass__(**options)
        owners = [base for base in cls.__mro__ if "close" in vars(base)]
        if owners[0] is Env and owners[1:]:
            cls.close = vars(owners[1])["close"]  # type: ignore[method-assign]

    def start(self, row: dict[str, Any]) -> Any:
        """Gets the data's row, with `sample_index`. Returns text, images or messages as the prompt, or None."""

    def step(self, text: str) -> Any:
        """Gets a turn of the model. Returns what the model reads next, or None to end, and the turn's reward.

        What it reads is text, a PIL image, or a list of texts and images.
        """
        return None, 0.0

    def close(self) -> Any:
        """Frees what the environment holds. It is called once, however the episode ends, even if `start` failed."""
