"""What a rank was doing when it ran out of memory, and the budget that can make that smaller."""

from dataclasses import dataclass
from typing import Literal

BudgetKey = Literal["micro_batch_tokens", "kv_cache_tokens"]


@dataclass(frozen=True)
class Shortage:
    """The work that did not fit in memory."""

    key: BudgetKey | None
    """The budget that bounds it, or None if no budget can shrink it."""
    what: str = ""
    """The work with its size, such as "a micro-batch of 900 tokens". The model's own state has no description."""
    tokens: int = 0
    """Its size as the budget counts it, or 0 if that is not known."""
    least: int = 1
    """The lowest budget that leaves the result alone."""
    ways_out: tuple[str, ...] = ()
    """What the user can change if no budget helps. `{model}` stands for the model's key in the config."""

    def halve(self, budget: int) -> int | None:
        """Halves `budget` as often as it takes to change the work. None if it cannot be lowered."""
        if self.key is None or budget <= self.least:
            return None
        budget //= 2
        while budget >= self.tokens > 0:
            budget //= 2
        return max(budget, self.least)


SHORTER_ROWS = "lower data.max_prompt_tokens or sampling.max_new_tokens"
OWN_STATE = Shortage(None)
"""The weights, their gradients or the optimizer's state did not fit."""


@dataclass(frozen=True)
class LoweredBudget:
    """A budget that was lowered, because the work that is described by `what` ran out of memory."""

    key: BudgetKey
    old: int
    new: int
    what: str
