"""Replaces lost workers, a bounded number of times, and says when the run must go back to a checkpoint."""

import logging
from collections.abc import Collection
from contextlib import suppress

from chatflow.records.errors import OutOfMemory, RestoredDamage, RunFailed, WorkerLost
from chatflow.records.groups import GroupId
from chatflow.runtime.messages import Elastic, Executor

POLL_SECONDS = 0.25  # how soon a stop request or a hang is seen; a task that ends wakes the driver at once
_log = logging.getLogger("chatflow")


class RollBack(Exception):
    """State that only a checkpoint can bring back was lost, or the pools have changed their size."""


class Recovery:
    """The policy for lost workers: it replaces them, and counts the restarts against `faults.max_restarts`."""

    def __init__(self, executor: Executor, stateful: Collection[GroupId], max_restarts: int) -> None:
        self.executor = executor
        self._stateful, self._max_restarts = stateful, max_restarts
        self._restarts = 0
        self._incident: set[tuple[GroupId, bool, tuple[int, ...]]] = set()  # what was lost since a step last ended
        self._damage: str | None = None
        self._pristine = set(stateful)  # worker groups whose models are as they were loaded

    def note_work(self) -> None:
        """Tasks are about to run, so no model is sure to be as it was loaded."""
        self._pristine.clear()

    def recover(self, lost: WorkerLost, can_resync: bool = False) -> None:
        """Replaces the lost workers. Raises `RollBack` unless their task can simply be run again.

        With `can_resync`, they are a rollout replica's, and a sync can give them their weights again.
        """
        if lost.unplaced and self.resize():
            raise RollBack from None
        self._replace(lost)
        if (lost.group_id in self._stateful and not can_resync) or lost.inputs_lost:
            raise RollBack from None

    def wait_until_idle(self) -> None:
        """Waits until every worker is up and idle. The results of tasks that end meanwhile are dropped."""
        while self.executor.busy:
            try:
                self.executor.wait(POLL_SECONDS)
            except WorkerLost as lost:
                with suppress(RollBack):
                    self.recover(lost)

    def can_grow(self) -> bool:
        return isinstance(self.executor, Elastic) and self.executor.can_grow()

    def resize(self) -> bool:
        """Fits the elastic pools to the devices that there are. If it returns True, the run must roll back."""
        renewed = self.executor.resize() if isinstance(self.executor, Elastic) else []
        self._pristine.update(renewed)
        return bool(renewed)

    def reload_models(self) -> None:
        """Takes the stateful models back to the start, where no checkpoint holds them."""
        for group_id in self._stateful:
            if group_id not in self._pristine:
                self.executor.replace(group_id)
        self.wait_until_idle()

    def take_damage(self) -> str | None:
        """What the workers have found wrong with a checkpoint since the last call, if anything."""
        damage, self._damage = self._damage, None
        return damage

    def step_ended(self) -> None:
        self._incident.clear()

    def checkpoint_committed(self) -> None:
        """Resets the count of restarts, which `faults.max_restarts` limits between two checkpoints."""
        self._restarts = 0

    def _replace(self, lost: WorkerLost) -> None:
        if isinstance(lost, OutOfMemory):  # no restart is counted, since a budget can be halved only so often
            self._incident.add((lost.group_id, lost.starting, ()))  # its partner in a sync may be lost with it
        elif isinstance(lost, RestoredDamage):  # nor here, since each attempt takes an older checkpoint
            self._damage = self._damage or str(lost)
        else:
            self._count_restart(lost)
        self.executor.replace(lost.group_id, lost.ranks)
        if not lost.ranks:
            self._pristine.add(lost.group_id)

    def _count_restart(self, lost: WorkerLost) -> None:
        # A dead node counts once, although it takes several worker groups with it, and then perhaps their
        # replacements, which Ray may still send there.
        loss = lost.group_id, lost.starting, lost.ranks
        if not self._incident or loss in self._incident:
            self._incident.clear()
            self._restarts += 1
        self._incident.add(loss)
        if self._restarts > self._max_restarts:
            raise RunFailed(
                f"{lost}\nGiving up after {self._max_restarts} restarts (faults.max_restarts) without a new "
                f"checkpoint. {lost.advice}The same command resumes from the last checkpoint."
            ) from None
        who = str(lost.group_id)
        if lost.ranks:
            who = f"{'ranks' if len(lost.ranks) > 1 else 'rank'} {', '.join(map(str, lost.ranks))} of {who}"
        _log.warning("%s\nReplacing %s (restart %d of %d).", lost, who, self._restarts, self._max_restarts)
