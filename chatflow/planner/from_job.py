"""Describes a checked config to the planner: its work, its lengths from the data, and its own placement."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from chatflow.compiler.checks.models import check_settings
from chatflow.compiler.checks.placement import check_placement
from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.flows import calls, training_samplers
from chatflow.compiler.preflight import JobSpec
from chatflow.config.degrees import device_unit
from chatflow.config.schema import Config
from chatflow.data.image_tokens import placed_images, sharing_keys
from chatflow.flow.graph import BATCH, MethodKind, Node
from chatflow.models.prefixes import common_prefix
from chatflow.planner.allocations import Allocation, Budgets, allocations_of, budgets_of
from chatflow.planner.budgets import choose_budgets, used_budgets
from chatflow.planner.devices import DATA_SHEETS, GB, Cluster
from chatflow.planner.display import device_range, gigabytes
from chatflow.planner.estimator import Estimator, Load
from chatflow.planner.local import this_machine
from chatflow.planner.workload import Lengths, Workload, completion_limit
from chatflow.records.errors import Refused
from chatflow.records.groups import GroupId
from chatflow.roles.policy import Policy
from chatflow.schedule.placement import Device, place, settings_of
from chatflow.schedule.shrinking import smallest
from chatflow.storage.folder import Folder
from chatflow.tokenization.examples import encode_row, row_prompt_ids

_SAMPLE = 128  # rows of the data
_UNKNOWN_PROMPT = 128  # tokens, where a flow makes its own prompts and sets no limit


class AllocatedJob(NamedTuple):
    """A placement of a job's worker groups on numbered devices, with each model's budgets."""

    allocations: dict[GroupId, Allocation]
    budgets: dict[str, Budgets]
    devices: list[Device]


def allocate(job: JobSpec, default_devices: int) -> AllocatedJob:
    """The placement that the job's config itself has."""
    group_ids = _execution(job, job.config).worker_groups
    check_placement(job.config, group_ids, job.model_info, default_devices)
    # A reference for which a LoRA policy stands in has no workers, but its allocation is what makes that so.
    idle = [GroupId(name) for name in job.model_info if GroupId(name) not in group_ids]
    allocations, devices = allocations_of(job.config, [*group_ids, *idle], default_devices)
    return AllocatedJob(allocations, budgets_of(job.config), devices)


def in_process_allocations(job: JobSpec) -> dict[GroupId, Allocation]:
    """With `--local`, every model has one rank, and all share one device."""
    specs = place(job.config, _execution(job, job.config).worker_groups, 1, one_rank=True).worker_groups.values()
    return {
        spec.id: Allocation(0, 1, zero=settings_of(job.config, spec.id).parallel.zero, offload=spec.offloads)
        for spec in specs
        if spec.pool
    }


def budgeted(at: AllocatedJob, estimator: Estimator) -> AllocatedJob:
    """The placement with the budgets that a run on the estimator's devices would choose."""
    return at._replace(budgets=choose_budgets(estimator, estimator.route(estimator.config), at.allocations))


def workload_of(job: JobSpec, sampled: Mapping[str, Sequence[int]] | None = None) -> Workload:
    """The job's work. `sampled` has an earlier run's completion lengths, by the suffix of their files."""

    def permits(config: Config, group_id: GroupId) -> bool:
        try:
            check_settings(config, group_id.model, job.roles[group_id.model])
            check_placement(config, [group_id], job.model_info, None, suggests=False)
        except Refused:
            return False
        return True

    prompts, completions = _data_lengths(job)
    for index, node in enumerate(training_samplers(job.graph)):
        if lengths := (sampled or {}).get(node.name if index else ""):
            limit = completion_limit(job.config, node)
            completions[node.name] = Lengths.of((min(length, limit) for length in lengths), limit)
    policies = [name for name in job.model_info if issubclass(job.roles[name], Policy)]
    return Workload(
        job.config,
        job.model_info,
        policies,
        prompts,
        completions,
        lambda config: _execution(job, config).train,
        permits,
    )


def _execution(job: JobSpec, config: Config) -> ExecutionGraph:
    return ExecutionGraph(replace(job, eval=None), config, Folder(config.output_dir))


def _data_lengths(job: JobSpec) -> tuple[Lengths, dict[str, Lengths]]:
    """The lengths of the prompts, and of the completions that each `encode` reads."""
    split, data = job.train, job.config.data
    readers = [
        node
        for node in calls(job.graph, MethodKind.GENERATE, MethodKind.ENCODE)
        if node.model in job.model_info and node.inputs[:1] == [BATCH] and "prompt" not in node.kwargs
    ]
    if not (readers and split.lengths):
        return Lengths.of([min(data.max_prompt_tokens or _UNKNOWN_PROMPT, _UNKNOWN_PROMPT)]), {}
    stride = math.ceil((len(split.dataset) - len(split.dropped)) / _SAMPLE)
    rows = split.dataset.rows(itertools.islice(split.kept(), 0, None, stride))
    tokenizer, limit = job.tokenizers[str(readers[0].model)], data.max_prompt_tokens

    def prompt_ids(row: dict[str, Any]) -> list[int]:
        with suppress(Refused):  # a run of the first release may have such a row ahead of it
            return row_prompt_ids(tokenizer, row, limit)
        return []

    encoded = [sharing_keys(np.array(ids), placed_images(ids)) for ids in map(prompt_ids, rows)]
    sizes = [len(tokens) for tokens in encoded]

    def written(node: Node) -> list[int]:
        context, found = job.model_info[str(node.model)].context or 2**31, []
        for (row, size), column in itertools.product(zip(rows, sizes, strict=True), node.args[1:] or ["completion"]):
            with suppress(Refused):  # the run reports such a row when it gets there
                found.append(min(len(encode_row(tokenizer, row, [column], limit, context)[0][0]), context) - size)
        return [max(length, 1) for length in found or [1]]

    prompts = Lengths.of(sizes, min(split.lengths.longest, limit or split.lengths.longest))
    prompts = replace(prompts, common=min(common_prefix(encoded[0], tokens) for tokens in encoded))
    return prompts, {node.name: Lengths.of(written(node)) for node in readers if node.method_kind is MethodKind.ENCODE}


def lacking(estimator: Estimator, loads: list[Load], devices: Sequence[Device]) -> str | None:
    """What is short, if the loads do not fit."""
    cluster, fullness = estimator.cluster, estimator.fullness(loads)
    if fullness <= 1:
        return None
    worst = max(loads, key=lambda load: load.peak)
    shares = ", ".join(f"{group_id} {gigabytes(size)}" for group_id, size in worst.worker_groups.items())
    where = device_range(devices, worst.start, worst.stop)
    need, supply = gigabytes(fullness * cluster.usable), gigabytes(cluster.usable)
    if cluster.on_gpu:
        return f"each device of {where} needs {need} and has {supply} to use (at their own peaks: {shares})"
    return f"the workers on a node need {need} of memory and have {supply} to use (on each of {where}: {shares})"


def budget_rows(at: AllocatedJob, estimator: Estimator) -> dict[str, dict[str, int]]:
    """By model, the budgets that its calls depend on."""
    routed = estimator.routed(at.allocations)
    used = {name: used_budgets(routed, name) for name in estimator.workload.model_info}
    return {name: {key: getattr(at.budgets[name], key) for key in keys} for name, keys in used.items() if keys}


class MemoryEstimate(NamedTuple):
    """What `check` says of memory."""

    loads: list[Load]
    devices: list[Device]
    budgets: dict[str, dict[str, int]]
    cluster: Cluster
    warning: str | None  # if the run would not fit


def memory_estimate(job: JobSpec) -> MemoryEstimate:
    """The config's own placement, with the budgets that a run would choose.

    The devices are taken to be this machine's. Where it lacks the GPUs that the config asks for, only a load
    that no known GPU holds is warned of.
    """
    config, cluster = job.config, this_machine(job.config.device != "cpu")
    supply, advice = "on this machine", "chatflow plan searches for a placement that fits"
    if config.device == "cuda" and not cluster.on_gpu:
        name = max(DATA_SHEETS, key=lambda name: DATA_SHEETS[name].memory_gb)
        cluster, supply = Cluster(name, True, DATA_SHEETS[name].memory_gb * GB), f"even on {name} GPUs"
    elif not cluster.on_gpu and config.device == "auto":
        advice = f"Set device: cuda if it is meant for GPUs elsewhere; {advice}"
    # Without pools, the fewest devices that every layout and range has room in.
    settings = [settings_of(config, group_id) for group_id in _execution(job, config).worker_groups]
    unit = math.lcm(*(device_unit(each.parallel) for each in settings if not each.devices))
    least = max([cluster.size, *(each.devices[1] for each in settings if each.devices)])
    at, estimator = allocate(job, unit * math.ceil(least / unit)), Estimator(workload_of(job), cluster)
    at = budgeted(at, estimator)
    loads = estimator.loads(at.allocations, at.budgets)
    short = lacking(estimator, loads, at.devices)
    warning = short and f"this run would not fit {supply}: {short}. {advice}."
    if not warning and (least_config := smallest(config)).pools != config.pools:
        shrunk_warning = memory_estimate(replace(job, config=least_config)).warning
        warning = shrunk_warning and f"with its pools at their min_devices, {shrunk_warning}"
    return MemoryEstimate(loads, at.devices, budget_rows(at, estimator), cluster, warning)
