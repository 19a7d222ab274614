"""Says what limits a run's speed, and which settings would help."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from chatflow.config.engines import DEFAULT_ENGINE, ENGINES
from chatflow.config.schema import ModelConfig
from chatflow.records.events import TaskEvent, TaskKind
from chatflow.report import timing as kinds
from chatflow.report.stored import StoredRun
from chatflow.report.timing import RunTiming, activity

_WORTH_SAYING = 0.2  # of the critical path, for an activity that is not the largest
_MUCH_IDLE = 0.3
_OVERLAP = "`schedule.max_staleness: 1` lets sampling overlap training, which changes the result"


@dataclass(frozen=True)
class Advice:
    """One thing that a report points out, and what to do about it. Settings and commands are between backticks."""

    headline: str
    advice: str


def bottlenecks(run: StoredRun, timing: RunTiming) -> list[Advice]:
    findings: list[Advice] = []
    for kind, share in timing.shares().items():
        if findings and share < _WORTH_SAYING:
            break
        seconds: dict[str, float] = defaultdict(float)
        for task in timing.path:
            if activity(task) == kind:
                seconds[task.name] += task.end - task.start
        node = max(seconds, key=seconds.__getitem__, default="")
        where = f", {'all in' if len(seconds) == 1 else 'led by'} `{node}`" if node else ""
        lead = f"Next is {kind}" if findings else f"The run is limited by {kind}"
        said = " ".join(finding.advice for finding in findings)
        leader = next((task for task in timing.path if task.name == node), None)
        sentences = list(_advice(kind, leader, run, timing))
        advice = " ".join([sentence for sentence in sentences if sentence not in said] or sentences)
        findings.append(Advice(f"{lead}: {share:.0%} of the critical path{where}.", advice))
    idle = timing.device_idle()
    if timing.one_process:
        findings.append(Advice("Tasks took turns.", "With `--local` they always do; on Ray they can overlap."))
    elif len(idle) > 1 and fmean(idle) > _MUCH_IDLE:
        advice = "`chatflow plan` searches for a placement that keeps them busier."
        findings.append(Advice(f"The devices are idle {fmean(idle):.0%} of the time.", advice))
    return findings


def _advice(kind: str, leader: TaskEvent | None, run: StoredRun, timing: RunTiming) -> Iterator[str]:
    """Sentences on one activity. `leader` is a task of the node that has most of its time on the critical path."""
    node, owner, task_kind = (leader.name, leader.owner, leader.kind) if leader else ("", "", None)
    settings, model = run.settings, f"models.{owner}"

    def now(key: str) -> str:
        return f"`{key}` (now {settings[key]})" if settings.get(key) is not None else f"`{key}`"

    def only_at_the_end(key: str) -> bool:
        every, steps = settings.get(key), settings.get("steps")
        return isinstance(every, int) and isinstance(steps, int) and every >= steps

    own = {device for task in timing.tasks if task.name == node for device in task.devices}

    def apart_from(other: str) -> bool:
        theirs = {device for task in timing.tasks if activity(task) == other for device in task.devices}
        return bool(theirs) and own.isdisjoint(theirs)

    streams = settings.get("schedule.chunks", 1) != 1 or any(
        key.startswith("schedule.prompts_per_call.") for key in settings
    )
    stale = bool(settings.get("schedule.max_staleness"))
    if kind == kinds.SAMPLING:
        if not apart_from(kinds.TRAINING):
            yield f"With devices to spare, give it a pool of its own in `{model}.calls.generate.pool`."
            yield from [] if stale else [f"Then {_OVERLAP}."]
        elif stale:
            yield f"Give its pool more devices, or more rows at once by a higher {now('schedule.max_staleness')}."
        else:
            yield f"The trainer waits for it: {_OVERLAP}."
        if run.series(f"{owner}/turns"):
            yield f"This includes waiting for environments, of which {now('episodes.concurrency')} run at once."
        if settings.get("schedule.chunks", 1) != 1 and not stale:
            yield f"Each chunk waits for its own longest row, so a lower {now('schedule.chunks')} may sample faster."
        if settings.get(f"{model}.calls.generate.engine", DEFAULT_ENGINE) == DEFAULT_ENGINE:
            tokens = max((value for _, value in run.series("completion_tokens")), default=0) / max(len(own), 1)
            budget = settings.get(f"{model}.kv_cache_tokens", math.inf)
            verb = "Raise"
            if budget == "auto":  # on GPUs the run has already taken what there is
                verb, budget = "On CPUs, raise", ModelConfig.model_fields["kv_cache_tokens"].default
            if f"{model}.kv_cache_tokens" in run.lowered:
                yield f"The run lowered `{model}.kv_cache_tokens` for a lack of memory, so fewer rows sample at once."
            elif isinstance(budget, int | float) and 2 * tokens > budget:  # prompts take room there too
                yield f"{verb} {now(f'{model}.kv_cache_tokens')} to sample more rows at once."
            faster = next(name for name, engine in ENGINES.items() if engine.holds_weights)
            yield f"On GPUs, try `{model}.calls.generate.engine: {faster}`."
    elif kind in (kinds.TRAINING, kinds.SCORING):
        if apart_from(kinds.SAMPLING) and kind == kinds.TRAINING and not stale:
            yield f"The sampler waits for it: {_OVERLAP}."
        elif apart_from(kinds.SAMPLING) and kind == kinds.SCORING and not streams:
            yield f"Raise {now('schedule.chunks')}, so that it starts on the first samples while the rest are drawn."
        if settings.get(f"{model}.activation_checkpointing") and kind == kinds.TRAINING:
            yield f"If memory allows, turn off `{model}.activation_checkpointing`."
        if f"{model}.micro_batch_tokens" in run.lowered:
            yield f"The run lowered `{model}.micro_batch_tokens` for a lack of memory, so its passes are smaller."
        else:
            yield f"On GPUs, raise {now(f'{model}.micro_batch_tokens')} as far as memory allows."
        yield "For more devices, `chatflow plan` finds a layout."
    elif kind == kinds.FUNCTIONS:
        parts = f"lower `schedule.prompts_per_call` for `{node}`" if streams else now("schedule.chunks")
        yield f"Raise {now('schedule.op_workers')} and {parts}, so that parts of a step run at once, beside sampling."
        if settings.get(f"{model}.functions"):
            yield (
                "A function that waits, as for a server, gains from a higher `concurrency`, "
                "and one that computes from `processes`, with a `batch_size` if it scores whole batches."
            )
        yield from (
            [] if stale else ["`schedule.max_staleness: 1` hides it behind the next step, and changes the result."]
        )
    elif kind == kinds.MOVING:
        if task_kind in (TaskKind.OFFLOAD, TaskKind.ONLOAD):
            yield f"If the models fit together, turn off `{model}.offload`."
        yield "`chatflow plan` weighs these moves against what they gain."
    elif kind == kinds.EVALUATION and only_at_the_end("eval.every"):
        yield f"It ran only before and after training. Evaluate fewer prompts with {now('eval.max_prompts')}."
    elif kind == kinds.EVALUATION:
        yield f"Raise {now('eval.every')}, or evaluate fewer prompts with {now('eval.max_prompts')}."
    elif task_kind is TaskKind.SAVE and only_at_the_end("checkpoint.every"):
        yield "It saved only at the end, which a longer run will hardly notice. `checkpoint.every: null` saves nothing."
    elif task_kind is TaskKind.SAVE:
        yield f"Raise {now('checkpoint.every')}, or put `output_dir` on faster storage."
    else:
        if streams and kind == kinds.BETWEEN:
            yield f"Make fewer, larger tasks: lower {now('schedule.chunks')}, or raise `schedule.prompts_per_call`."
        yield "Every step writes its metrics and samples to `output_dir`, so faster storage would help."
