"""The trial's reward function."""

from collections.abc import Sequence


def odd_share(completion_ids: Sequence[Sequence[int]], **columns: object) -> list[float]:
    """The share of a completion's tokens whose id is odd. A random model scores about a half."""
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
