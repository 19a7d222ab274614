"""A reward model learns to score `chosen` above `rejected` (Stiennon et al. 2020; Ouyang et al. 2022).

A `margin` column says by how much (Touvron et al. 2023).
"""

import math
from contextlib import suppress
from typing import Any

from pydantic import NonNegativeFloat

import chatflow as cf
from chatflow import losses


def read_margin(value: Any, where: str) -> float:
    """A cell of the `margin` column as a number. A table gives text, and an empty cell is 0."""
    with suppress(TypeError, ValueError, OverflowError):
        number = 0.0 if value is None or not str(value).strip() else float(value)
        if not math.isinf(number) and not isinstance(value, bool):
            return 0.0 if math.isnan(number) else number
    raise cf.Refused(f'{where}: "margin" is {value!r:.80}; make it a finite number, or leave it empty for 0')


@cf.op(scope="group", seeded=False)
def margins(batch: Any) -> float:
    if "margin" not in batch:  # held-out data need not have the column
        return 0.0
    return read_margin(batch["margin"][0], f"prompt_index {batch['prompt_index'][0]}")


def compute_flow(models: Any, batch: Any, *, center_coef: NonNegativeFloat = 0.0) -> None:
    pairs = models.reward.encode(batch, "chosen", "rejected")
    margin = {"margin": margins(batch)} if "margin" in batch else {}
    models.reward.train(losses.pairwise, pairs, center_coef=center_coef, **margin)
