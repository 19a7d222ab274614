"""What an episode that forks tells the sampler: the turns that it wants, and at its end the branches to train."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chatflow.envs.episode import EpisodeResult, SampledTurn


class BranchTurn(NamedTuple):
    """A request for a turn of one of an episode's rollouts, which reads `tokens` and then samples."""

    rollout: int
    """Rollouts are numbered as they begin. For a new one that is no fork, `tokens` are the prompt."""
    fork: tuple[int, int] | None
    """For a new rollout that begins as another does: that one's number, and how many tokens they share."""
    tokens: list[int]
    max_tokens: int
    stop: tuple[str, ...]
    """Stop strings, besides the call's."""
    seed: int
    """With the episode's own seed, it decides the turn's random numbers."""


SampleBranchTurn = Callable[[BranchTurn], Awaitable[SampledTurn]]


class BranchRecord(NamedTuple):
    """A path from a root to a leaf, whose tokens are the first `length` of one of the episode's rollouts."""

    rollout: int
    length: int
    trained_from: int
    """The sampled tokens before this position are trained in an earlier branch."""
    prompt: list[dict[str, Any]]
    transcript: list[dict[str, Any]]
    text: str
    finish_reason: str


@dataclass
class BranchedResult(EpisodeResult):
    """The record of an episode that may have forked. Its transcript and text are those of the branch `last`."""

    branches: list[BranchRecord] = field(default_factory=list)
    last: int = 0
    turn_count: int = 0

    @property
    def turns(self) -> int:
        return self.turn_count
