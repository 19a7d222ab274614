"""The batches that a replica is sampling, which share one engine and advance in time slices."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from chatflow.envs.branches import BranchTurn
from chatflow.envs.bridge import EpisodeBridge, EpisodeEvent, PlayedEpisode
from chatflow.envs.episode import EpisodeResult
from chatflow.parallel.mesh import Axis
from chatflow.rollout.engine import Rollout, SamplingEngine, longest_first
from chatflow.rollout.stop_strings import StopStrings

T = TypeVar("T")
_POLL_SECONDS = 0.05  # the longest wait for environments before the deadline is checked and progress is reported


class RolloutQueue:
    """A queue of batches of rollouts, which drives a sampling engine and the rollouts' episodes.

    All ranks of a replica make the same calls. The first rank alone runs the episodes and decides when a time slice
    ends, and broadcasts both to the others.
    """

    def __init__(
        self,
        engine: SamplingEngine,
        replica: Axis,
        on_progress: Callable[[], None],
        max_live: int | None = None,
        stop_strings: Callable[[tuple[str, ...]], StopStrings | None] = lambda _: None,
    ) -> None:
        """At most `max_live` episodes run at once. `stop_strings` prepares those that an agent asks for."""
        self.engine, self._replica, self._on_progress = engine, replica, on_progress
        self._stop_strings = stop_strings
        self._batches: dict[Hashable, list[Rollout]] = {}
        self._bridge = EpisodeBridge[Rollout](engine.context, max_live, lambda row, number: row.branches[number])
        self._results: dict[Rollout, EpisodeResult] = {}

    def add(self, key: Hashable, rows: Sequence[Rollout], episodes: Mapping[Rollout, PlayedEpisode]) -> None:
        self._batches[key] = longest_first(rows)
        for row, episode in episodes.items():
            row.remaining_tokens, row.in_episode = 0, True
            if self._replica.index == 0:
                self._bridge.add(row, episode)

    def remove(self, key: Hashable) -> dict[Rollout, EpisodeResult]:
        """Drops a batch, and returns the results of its episodes."""
        return {row: self._results.pop(row) for row in self._batches.pop(key) if row in self._results}

    def close(self) -> None:
        self._bridge.close()
        self.engine.close_queue()

    def unfinished(self) -> dict[Hashable, int]:
        return {key: sum(not row.finished for row in rows) for key, rows in self._batches.items()}

    def advance(self, seconds: float, version: int) -> None:
        """Samples until all rows finish, or for about `seconds`. New tokens are marked with the weights' `version`."""
        with self.engine.running():
            deadline = time.monotonic() + seconds

            def go_on() -> bool:
                self._bridge.return_finished_turns()
                return time.monotonic() < deadline and not self._bridge.has_events()

            busy = True
            while rows := [row for batch in self._batches.values() for row in batch if not row.finished]:
                episodic = any(row.in_episode for row in rows)
                if episodic:
                    self._apply_events(rows, 0 if busy else _POLL_SECONDS)
                    if not (rows := [each for row in rows if not row.finished for each in (row, *row.branches)]):
                        break
                self.engine.decode(rows, go_on if episodic or seconds < math.inf else None)
                self._bridge.return_finished_turns()
                busy = any(len(row.versions) < len(row.logprobs) for row in rows)
                for row in rows:
                    row.versions += [version] * (len(row.logprobs) - len(row.versions))
                # A slice must not end while the episodes' loop is blocked: each end counts as progress, and would hide
                # the hang.
                if seconds < math.inf:
                    slice_over = time.monotonic() >= deadline and self._bridge.is_responsive()
                    if self._broadcast(slice_over):
                        break

    def _apply_events(self, rows: Sequence[Rollout], seconds: float) -> None:
        """Applies the episodes' events to their rows on every rank. Waits up to `seconds` if there are none yet."""
        position = {row: at for at, row in enumerate(rows)}
        events: list[tuple[int, EpisodeEvent]] = []
        if self._replica.index == 0:
            events = [(position[row], event) for row, event in self._bridge.take_events(seconds)]
        for at, event in self._broadcast(events):
            if isinstance(event, EpisodeResult):
                rows[at].end_episode()
                self._results[rows[at]] = event
            elif isinstance(event, BranchTurn):
                own = rows[at].params.stop
                stop = self._stop_strings((*(own.strings if own else ()), *event.stop))
                rows[at].begin_branch_turn(event, stop, self.engine)
            else:
                rows[at].begin_turn(*event)
        if self._bridge.is_responsive():
            self._on_progress()

    def _broadcast(self, value: T) -> T:
        """Returns the first rank's `value` on every rank of the replica."""
        values = [value]
        if self._replica.size > 1:
            dist.broadcast_object_list(values, self._replica.ranks[0], self._replica.group, torch.device("cpu"))
        return values[0]
