"""Estimates the disk space that a run's folder will take, and says when that is not there."""

import math
import os
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from chatflow.compiler.evaluation import Evaluation
from chatflow.compiler.execution_graph import ExecutionGraph
from chatflow.compiler.preflight import JobSpec
from chatflow.compiler.splits import DataSplit
from chatflow.flow.graph import Node
from chatflow.planner.display import disk_size
from chatflow.planner.network import NetworkShare
from chatflow.planner.workload import completion_limit
from chatflow.records.errors import RunFailed
from chatflow.report.logs import RECENT_STEPS
from chatflow.report.timeline import MOST_SPANS
from chatflow.roles.call_sampling import plays_episodes
from chatflow.roles.policy import Policy
from chatflow.storage.folder import Folder

# Bytes. Weights are stored as float32, and the rest as JSON.
_WEIGHT = 4
_TOKENIZER_ENTRY = 75
_SAMPLE_ROW, _TOKEN_TEXT, _LOGPROB = 230, 4, 19
_EPISODE_TOKEN = 6  # in the mask, and again in the transcript
_TASK, _TASK_DEVICE, _SPAN = 300, 10, 180
_METRICS_ROW, _METRICS_OF_A_NODE = 200, 100
_UNKNOWN_PROMPT = 128  # tokens, where a flow makes its own prompts


@dataclass(frozen=True)
class DiskEstimate:
    """The bytes that a run's folder holds at most, by part. Custom roles and `debug` files are left out."""

    checkpoints: int  # those that are kept, and the one that is being written
    exports: int
    samples: int  # held-out ones too, if every completion runs to its limit
    logs: int

    @property
    def total(self) -> int:
        return self.checkpoints + self.exports + self.samples + self.logs

    def describe(self) -> str:
        return ", ".join(f"{part} {disk_size(size)}" for part, size in asdict(self).items())


def disk_estimate(job: JobSpec, execution: ExecutionGraph) -> DiskEstimate:
    config = job.config
    saves = math.ceil(config.steps / config.checkpoint.every) if config.checkpoint.every else 0
    if keeps_best := bool(config.checkpoint.keep_best):
        saves += math.ceil(config.steps / config.eval.every) if job.eval else 0
    saved, exported = (
        [_whole_network(job, node.owner) for node in nodes if node.owner in job.model_info]
        for nodes in (execution.save, execution.export)
    )
    samples = sum(_samples_bytes(job, source.sampler) for _, source in execution.sample_writers)
    return DiskEstimate(
        round(min(saves, config.checkpoint.keep + keeps_best + 1) * sum(map(_checkpoint_bytes, saved))),
        round(sum(map(_export_bytes, exported))),
        round(samples + _completions_bytes(job, execution.evaluation)),
        round(_logs_bytes(job, execution)),
    )


def free_bytes(folder: Folder) -> int | None:
    """What this machine has free where `folder` is, or would be made. An object store has no such figure."""
    if not folder.is_local:
        return None
    path = Path(str(folder))
    with suppress(OSError):
        return shutil.disk_usage(next(filter(os.path.exists, (path, *path.parents)))).free
    return None


def disk_warning(estimate: DiskEstimate, folder: Folder) -> str | None:
    """What the run has already written counts as room, since it is part of the estimate."""
    if (free := free_bytes(folder)) is None or estimate.total <= free:
        return None
    used = 0
    with suppress(RunFailed):
        used = sum(folder.sizes().values())
    if estimate.total <= free + used:
        return None
    further = f", of which it holds {disk_size(used)}" if used > estimate.total / 100 else ""
    return (
        f"output_dir: {folder} may need {disk_size(estimate.total)} ({estimate.describe()}){further}, "
        f"and its disk has {disk_size(free)} free. Free some space, choose another output_dir, lower checkpoint.keep, "
        "or store fewer samples by samples.every, samples.max_prompts or samples.keep."
    )


def _whole_network(job: JobSpec, name: str) -> NetworkShare:
    is_policy = issubclass(job.roles[name], Policy)
    return NetworkShare(job.model_info[name], job.config.models[name], False, is_policy, None, dp=1, tp=1, pp=1, zero=0)


def _checkpoint_bytes(network: NetworkShare) -> float:
    weights = network.trained if network.settings.lora and network.settings.optimizer else network.parameters
    return _WEIGHT * (weights + network.moments * network.trained)


def _export_bytes(network: NetworkShare) -> float:
    """With LoRA, the merged model, and beside it the adapter with a tokenizer of its own."""
    tokenizer = _TOKENIZER_ENTRY * network.model_info.shape.vocabulary
    adapter = _WEIGHT * network.trained + tokenizer if network.settings.lora else 0
    return _WEIGHT * network.parameters + tokenizer + adapter


def _samples_bytes(job: JobSpec, sampler: Node) -> float:
    config, settings = job.config, job.config.samples
    if settings.every is None:
        return 0
    files = math.ceil(config.steps / math.lcm(settings.every, sampler.when.every))
    if settings.keep:
        files = min(files, settings.keep + 1 + config.schedule.max_staleness)  # the steps in flight have theirs too
    prompts = min(config.data.prompts_per_step, settings.max_prompts or config.data.prompts_per_step)
    return files * prompts * _group_bytes(job, sampler, job.train)


def _completions_bytes(job: JobSpec, evaluation: Evaluation) -> float:
    if not (job.eval and evaluation.settings.write_completions):
        return 0
    nodes = {node.name: node for node in evaluation.nodes_by_set[0]}
    samplers = [nodes[node.inputs[0]] for node in nodes.values() if node.summarises]
    prompts = sum(len(each.rows) for each in evaluation.sets)
    return _evaluations(job) * prompts * sum(_group_bytes(job, sampler, job.eval) for sampler in samplers)


def _evaluations(job: JobSpec) -> int:
    return 1 + math.ceil(job.config.steps / job.config.eval.every)


def _group_bytes(job: JobSpec, sampler: Node, split: DataSplit) -> float:
    """The rows of one prompt's samples."""
    info = job.model_info.get(sampler.owner)
    token = len(str(info.shape.vocabulary if info else 0)) + 1 + _TOKEN_TEXT
    prompt = split.lengths.median if split.lengths else _UNKNOWN_PROMPT
    completion = completion_limit(job.config, sampler)
    if info and info.context:
        completion = min(completion, info.context)
    sampled_token = token + _LOGPROB + (_EPISODE_TOKEN if plays_episodes(sampler) else 0)
    count = sampler.samples if isinstance(sampler.samples, int) else 1
    return count * (_SAMPLE_ROW + prompt * token + completion * sampled_token)


def _logs_bytes(job: JobSpec, execution: ExecutionGraph) -> float:
    """Each node is taken to run in every chunk, on the largest pool."""
    config = job.config
    devices = max((pool.devices for pool in config.pools.values()), default=1)
    trained, evaluated = (sum(node.kind != "source" for node in each) for each in (execution.train, execution.evaluate))
    nodes = trained + evaluated * _evaluations(job) / config.steps  # in an average step
    tasks = nodes * min(config.schedule.chunks, config.data.prompts_per_step)
    step = tasks * (_TASK + devices * _TASK_DEVICE) + _METRICS_ROW + nodes * _METRICS_OF_A_NODE
    return config.steps * step + _SPAN * min(min(config.steps, RECENT_STEPS) * tasks * devices, MOST_SPANS)
