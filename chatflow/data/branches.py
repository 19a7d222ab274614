"""How a sequence holds the branches of an agent's episode. To a flow the episode stays one row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chatflow.data.image_tokens import PlacedImage

BRANCHES = "_branches"
"""The column. Data may have one of this name, but holds no `Branches`."""


@dataclass(frozen=True, eq=False)
class Branch:
    """One path through an episode, from a first request to a turn that none continues."""

    tokens: NDArray[np.int64]
    mask: NDArray[np.bool_]
    """True at the sampled tokens that no earlier branch trains."""
    prompt_length: int
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int64]
    """Like `logprobs`, for each token under `mask`."""
    prompt: list[dict[str, Any]]
    transcript: list[dict[str, Any]]
    text: str
    finish_reason: str
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True, eq=False)
class Branches:
    """All branches of one episode, in the order in which its per-token values go through them."""

    each: tuple[Branch, ...]


def branches_in(value: Any) -> tuple[Branch, ...]:
    """The branches in one row's value of the column, which has none unless an agent played it."""
    return value.each if isinstance(value, Branches) else ()


def without_branches(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if not isinstance(value, Branches)}
