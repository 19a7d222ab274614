"""The batches that a replica is sampling, which share one engine and advance in slices of time."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from chatflow.envs.bridge import EnvBridge, News
from chatflow.envs.episode import Episode, Outcome
from chatflow.parallel.mesh import Axis
from chatflow.rollout.engine import Rollout, SamplingEngine, longest_first

T = TypeVar("T")
_POLL_SECONDS = 0.05  # the longest wait for an environment, between looks at the clock and signs of progress


class RolloutQueue:
    """All ranks of a replica make the same calls. The first one's clock counts, and it alone plays the episodes."""

    def __init__(self, engine: SamplingEngine, replica: Axis, on_progress: Callable[[], None]) -> None:
        self.engine, self._replica, self._on_progress = engine, replica, on_progress
        self._batches: dict[Hashable, list[Rollout]] = {}
        self._bridge = EnvBridge[Rollout](engine.context)
        self._outcomes: dict[Rollout, Outcome] = {}

    def add(self, key: Hashable, rows: Sequence[Rollout], episodes: Mapping[Rollout, Episode]) -> None:
        self._batches[key] = longest_first(rows)
        for row, episode in episodes.items():
            row.remaining_tokens, row.in_episode = 0, True
            if self._replica.index == 0:
                self._bridge.add(row, episode)

    def remove(self, key: Hashable) -> dict[Rollout, Outcome]:
        """Gives the outcomes of the batch's episodes."""
        return {row: self._outcomes.pop(row) for row in self._batches.pop(key) if row in self._outcomes}

    def close(self) -> None:
        self._bridge.close()
        self.engine.reset_cache()

    def unfinished(self) -> dict[Hashable, int]:
        return {key: sum(not row.finished for row in rows) for key, rows in self._batches.items()}

    def advance(self, seconds: float, version: int) -> None:
        """Samples for about so long, which may be infinite. `version` is that of the engine's weights."""
        with self.engine.running():
            deadline = time.monotonic() + seconds

            def go_on() -> bool:
                self._bridge.hand_over()
                return time.monotonic() < deadline and not self._bridge.has_news()

            busy = True
            while rows := [row for batch in self._batches.values() for row in batch if not row.finished]:
                episodic = any(row.in_episode for row in rows)
                if episodic:
                    self._hear(rows, 0 if busy else _POLL_SECONDS)
                    if not (rows := [row for row in rows if not row.finished]):
                        break
                self.engine.decode(rows, go_on if episodic or seconds < math.inf else None)
                self._bridge.hand_over()
                busy = any(len(row.versions) < len(row.logprobs) for row in rows)
                for row in rows:
                    row.versions += [version] * (len(row.logprobs) - len(row.versions))
                # A slice that ended while the environments' loop is blocked would count as progress, for ever.
                if seconds < math.inf and self._from_first(time.monotonic() >= deadline and self._bridge.responds()):
                    break

    def _hear(self, rows: Sequence[Rollout], seconds: float) -> None:
        """Applies what the episodes have for their rows, and waits so long if they have nothing yet."""
        place = {row: at for at, row in enumerate(rows)}
        heard: list[tuple[int, News]] = []
        if self._replica.index == 0:
            heard = [(place[row], news) for row, news in self._bridge.take_news(seconds)]
        for at, news in self._from_first(heard):
            if isinstance(news, Outcome):
                rows[at].in_episode, self._outcomes[rows[at]] = False, news
            else:
                rows[at].begin_turn(*news)
        if self._bridge.responds():
            self._on_progress()

    def _from_first(self, value: T) -> T:
        values = [value]
        if self._replica.size > 1:
            dist.broadcast_object_list(values, self._replica.ranks[0], self._replica.group, torch.device("cpu"))
        return values[0]
