"""Notices steps whose samples got no reward, and ends a run whose reward has died."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.flow.graph import MethodKind, Node, Ref
from chatflow.job.run_folder import RunFolder
from chatflow.records.errors import RunFailed
from chatflow.runtime.step_state import StepRecord

HIGH_SHARE = 0.5
_QUIET_STEPS = 100  # between two warnings of one reward's high share
_NO_CAUSE = "every reward was None or NaN"
_log = logging.getLogger("chatflow")


class _Tally(NamedTuple):
    """How many of a step's samples one source of reward saw, and how many of them it scored."""

    source: str
    samples: int
    scored: int


@dataclass(frozen=True)
class Streak:
    """Wholly unscored steps in a row, up to the latest."""

    first_step: int
    steps: int
    cause: str


class UnscoredWatch:
    """The count of the steps in a row in which no sample got a reward.

    Where the flow returns a `reward` that it computed, that decides. Otherwise a step is wholly unscored only if no
    reward model and no environment scored a sample, since each may be meant for some prompts only.
    """

    def __init__(self, execution: ExecutionGraph, max_steps: int) -> None:
        self._max_steps = max_steps
        self._nodes = execution.train
        self._headlines = {node.name: source.reward for node, source in execution.sample_writers if source.reward}
        self._env_samplers = {ref.node for node in self._nodes for ref in node.refs if ref.path == ("env_reward",)}
        scorers = {Ref(node.name) for node in self._nodes if node.method_kind is MethodKind.SCORE}
        self._computed = {name for name, reward in self._headlines.items() if reward not in scorers}
        self._warned_in: dict[str, int] = {}
        self.streak: Streak | None = None

    @property
    def has_given_up(self) -> bool:
        return self.streak is not None and self.streak.steps >= self._max_steps

    def state(self) -> dict[str, Any] | None:
        return asdict(self.streak) if self.streak else None

    def restore(self, state: Mapping[str, Any] | None) -> None:
        self.streak = Streak(**state) if state else None

    def give_up(self, run: RunFolder) -> RunFailed:
        """Withdraws the checkpoints of the unscored steps, and returns the error that ends the run."""
        assert self.streak
        kept = run.withdraw_checkpoints(self.streak.first_step)
        then = f"goes on from the checkpoint of step {kept}" if kept else "starts again, as no checkpoint came before"
        return RunFailed(
            f"no sample was scored in {self.streak.steps} steps in a row (faults.max_unscored_steps). "
            f"The first cause, in step {self.streak.first_step}: {self.streak.cause}\n"
            f"Once the reward works again, the same command {then}."
            + (" If you edit the reward's code or settings, add --allow-changes." if kept else "")
        )

    def observe(self, step: int, record: StepRecord) -> None:
        """Extends or ends the streak by a step whose training has ended, and warns of unscored samples."""
        tallies = {node.name: tally for node in self._nodes for tally in self._tally(node, record) if tally.samples}
        if not tallies:
            return
        cause = next(
            (record.unscored_causes[node.name] for node in self._nodes if node.name in record.unscored_causes), ""
        )
        deciding = [tallies[name] for name in self._computed & tallies.keys()] or tallies.values()
        if not any(tally.scored for tally in deciding):
            before = self.streak or Streak(step, 0, cause or _NO_CAUSE)
            self.streak = Streak(before.first_step, before.steps + 1, before.cause)
            _log.warning(
                "no sample of step %d was scored (%d in a row; faults.max_unscored_steps is %d): %s",
                *(step, self.streak.steps, self._max_steps, cause or _NO_CAUSE),
            )
            return
        self.streak = None
        for source, samples, scored in tallies.values():
            is_due = source not in self._warned_in or step >= self._warned_in[source] + _QUIET_STEPS
            if samples - scored >= HIGH_SHARE * samples and is_due:
                self._warned_in[source] = step
                message = "%s left %d of %d samples unscored in step %d%s"
                _log.warning(message, source, samples - scored, samples, step, f": {cause}" if cause else "")

    def _tally(self, node: Node, record: StepRecord) -> Iterator[_Tally]:
        """A metric's count leaves out None and NaN, so it is the number of samples that have a value."""
        logged = record.metrics.get(node.name, {})
        if node.name in self._headlines and "reward" in logged:
            source = self._headlines[node.name].node
            yield _Tally(source, logged["completion_tokens"].count, logged["reward"].count)
        elif node.method_kind is MethodKind.SCORE and "unscored" in logged:
            samples = logged["unscored"].count
            yield _Tally(node.name, samples, samples - int(logged["unscored"].total))
        elif node.name in self._env_samplers and "turns" in logged:
            yield _Tally(node.name, logged["turns"].count, logged["env_reward"].count)
