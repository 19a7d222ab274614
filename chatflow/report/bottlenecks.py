"""Says what limits a run's speed, and which settings would help."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from chatflow.config.engines import DEFAULT_ENGINE, ENGINES
from chatflow.config.schema import ModelConfig
from chatflow.records.events import TaskEvent, TaskKind
from chatflow.report import timing as activities
from chatflow.report.stored import StoredRun
from chatflow.report.timing import RunTiming, activity

_WORTH_SAYING = 0.2  # of the critical path, for an activity that is not the largest
_MUCH_IDLE = 0.3
_OVERLAP = "`schedule.max_staleness: 1` lets sampling overlap training, which changes the result"
_FASTER_STORAGE = "Every step writes its metrics and samples to `output_dir`, so faster storage would help."


@dataclass(frozen=True)
class Advice:
    """One thing that a report points out, and what to do about it. Settings and commands are between backticks."""

    headline: str
    advice: str


def bottlenecks(run: StoredRun, timing: RunTiming) -> list[Advice]:
    """Advice on the largest activity of the critical path, on any other that is large, and on idle devices."""
    findings: list[Advice] = []
    for name, share in timing.shares().items():
        if findings and share < _WORTH_SAYING:
            break
        seconds: dict[str, float] = defaultdict(float)
        for task, held_up in timing.path_seconds():
            if activity(task) == name:
                seconds[task.name] += held_up
        node = max(seconds, key=seconds.__getitem__, default="")
        where = f", {'all in' if len(seconds) == 1 else 'led by'} `{node}`" if node else ""
        lead = f"Next is {name}" if findings else f"The run is limited by {name}"
        said = " ".join(finding.advice for finding in findings)
        task_of_node = next((task for task in timing.path if task.name == node), None)
        sentences = list(_Adviser(run, timing, task_of_node).advise(name))
        advice = " ".join([sentence for sentence in sentences if sentence not in said] or sentences)
        findings.append(Advice(f"{lead}: {share:.0%} of the critical path{where}.", advice))
    idle = timing.device_idle()
    if timing.one_process:
        findings.append(Advice("Tasks took turns.", "With `--local` they always do; on Ray they can overlap."))
    elif len(idle) > 1 and fmean(idle) > _MUCH_IDLE:
        advice = "`chatflow plan` searches for a placement that keeps them busier."
        findings.append(Advice(f"The devices are idle {fmean(idle):.0%} of the time.", advice))
    return findings


class _Adviser:
    """A writer of sentences on the settings that would speed up one node, given how the run was configured."""

    def __init__(self, run: StoredRun, timing: RunTiming, task: TaskEvent | None) -> None:
        """`task` is any task of that node. The time between tasks has none."""
        self.run, self.timing, self.settings = run, timing, run.settings
        self.node, self.owner, self.task_kind = (task.name, task.owner, task.kind) if task else ("", "", None)
        self.model = f"models.{self.owner}"
        self.devices = {device for each in timing.tasks if each.name == self.node for device in each.devices}
        self.is_stale = bool(self.settings.get("schedule.max_staleness"))
        self.is_chunked = self.settings.get("schedule.chunks", 1) != 1 or any(
            key.startswith("schedule.prompts_per_call.") for key in self.settings
        )

    def advise(self, name: str) -> Iterator[str]:
        """`name` is the node's activity."""
        return {
            activities.SAMPLING: self._sampling,
            activities.TRAINING: self._training,
            activities.SCORING: self._scoring,
            activities.FUNCTIONS: self._functions,
            activities.MOVING: self._moving,
            activities.EVALUATION: self._evaluation,
            activities.SAVING: self._saving,
            activities.BETWEEN: self._between_tasks,
        }[name]()

    def _sampling(self) -> Iterator[str]:
        now = self._with_value
        if not self._shares_no_device_with(activities.TRAINING):
            yield f"With devices to spare, give it a pool of its own in `{self.model}.calls.generate.pool`."
            if not self.is_stale:
                yield f"Then {_OVERLAP}."
        elif self.is_stale:
            yield f"Give its pool more devices, or more rows at once by a higher {now('schedule.max_staleness')}."
        else:
            yield f"The trainer waits for it: {_OVERLAP}."
        if self.run.series(f"{self.owner}/branches"):  # which only an agent's episodes log
            yield "This includes the time that the agents spend between their requests."
        elif self.run.series(f"{self.owner}/turns"):
            yield f"This includes waiting for environments, of which {now('episodes.concurrency')} run at once."
        if self.settings.get("schedule.chunks", 1) != 1 and not self.is_stale:
            yield f"Each chunk waits for its own longest row, so a lower {now('schedule.chunks')} may sample faster."
        if self.settings.get(f"{self.model}.calls.generate.engine", DEFAULT_ENGINE) == DEFAULT_ENGINE:
            yield from self._kv_cache()
            faster = next(name for name, engine in ENGINES.items() if engine.holds_weights)
            yield f"On GPUs, try `{self.model}.calls.generate.engine: {faster}`."

    def _kv_cache(self) -> Iterator[str]:
        key = f"{self.model}.kv_cache_tokens"
        tokens = max((value for _, value in self.run.series("completion_tokens")), default=0)
        tokens_per_device = tokens / max(len(self.devices), 1)
        verb, budget = "Raise", self.settings.get(key, math.inf)
        if budget == "auto":  # on GPUs the run has already taken what there is
            verb, budget = "On CPUs, raise", ModelConfig.model_fields["kv_cache_tokens"].default
        if key in self.run.lowered:
            yield f"The run lowered `{key}` for a lack of memory, so fewer rows sample at once."
        elif isinstance(budget, int | float) and 2 * tokens_per_device > budget:  # prompts take room there too
            yield f"{verb} {self._with_value(key)} to sample more rows at once."

    def _training(self) -> Iterator[str]:
        if self._shares_no_device_with(activities.SAMPLING) and not self.is_stale:
            yield f"The sampler waits for it: {_OVERLAP}."
        if self.settings.get(f"{self.model}.activation_checkpointing"):
            yield f"If memory allows, turn off `{self.model}.activation_checkpointing`."
        yield from self._micro_batches()

    def _scoring(self) -> Iterator[str]:
        if self._shares_no_device_with(activities.SAMPLING) and not self.is_chunked:
            chunks = self._with_value("schedule.chunks")
            yield f"Raise {chunks}, so that it starts on the first samples while the rest are drawn."
        yield from self._micro_batches()

    def _micro_batches(self) -> Iterator[str]:
        key = f"{self.model}.micro_batch_tokens"
        if key in self.run.lowered:
            yield f"The run lowered `{key}` for a lack of memory, so its passes are smaller."
        elif self.settings.get(key) == "auto":
            yield f"On GPUs, `{key}: auto` leaves a margin, so a number above the one in the log may still fit."
        else:
            yield f"On GPUs, raise {self._with_value(key)} as far as memory allows."
        yield "For more devices, `chatflow plan` finds a layout."

    def _functions(self) -> Iterator[str]:
        now = self._with_value
        parts = f"lower `schedule.prompts_per_call` for `{self.node}`" if self.is_chunked else now("schedule.chunks")
        yield f"Raise {now('schedule.op_workers')} and {parts}, so that parts of a step run at once, beside sampling."
        if self.settings.get(f"{self.model}.functions"):
            yield (
                "A function that waits, as for a server, gains from a higher `concurrency`, "
                "and one that computes from `processes`, with a `batch_size` if it scores whole batches."
            )
        if not self.is_stale:
            yield "`schedule.max_staleness: 1` hides it behind the next step, and changes the result."

    def _moving(self) -> Iterator[str]:
        if self.task_kind in (TaskKind.OFFLOAD, TaskKind.ONLOAD):
            yield f"If the models fit together, turn off `{self.model}.offload`."
        yield "`chatflow plan` weighs these moves against what they gain."

    def _evaluation(self) -> Iterator[str]:
        max_prompts = self._with_value("eval.max_prompts")
        if self._only_at_the_end("eval.every"):
            yield f"It ran only before and after training. Evaluate fewer prompts with {max_prompts}."
        else:
            yield f"Raise {self._with_value('eval.every')}, or evaluate fewer prompts with {max_prompts}."

    def _saving(self) -> Iterator[str]:
        if self.task_kind is not TaskKind.SAVE:
            yield _FASTER_STORAGE
        elif self._only_at_the_end("checkpoint.every"):
            yield (
                "It saved only at the end, which a longer run will hardly notice. "
                "`checkpoint.every: null` saves nothing."
            )
        else:
            yield f"Raise {self._with_value('checkpoint.every')}, or put `output_dir` on faster storage."

    def _between_tasks(self) -> Iterator[str]:
        if self.is_chunked:
            chunks = self._with_value("schedule.chunks")
            yield f"Make fewer, larger tasks: lower {chunks}, or raise `schedule.prompts_per_call`."
        yield _FASTER_STORAGE

    def _with_value(self, key: str) -> str:
        value = self.settings.get(key)
        return f"`{key}`" if value is None else f"`{key}` (now {value})"

    def _only_at_the_end(self, key: str) -> bool:
        """Whether the interval under `key` is at least as long as the run."""
        every, steps = self.settings.get(key), self.settings.get("steps")
        return isinstance(every, int) and isinstance(steps, int) and every >= steps

    def _shares_no_device_with(self, other_activity: str) -> bool:
        """False if the run has no task of that activity."""
        theirs = {device for task in self.timing.tasks if activity(task) == other_activity for device in task.devices}
        return bool(theirs) and self.devices.isdisjoint(theirs)
