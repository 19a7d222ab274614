"""Turns a worker's exception into what the user is told."""

import re
from contextlib import suppress

import torch

from chatflow.config.schema import ModelConfig
from chatflow.config.source import user_traceback
from chatflow.models.info import read_model_info
from chatflow.models.memory import blamed, is_out_of_memory
from chatflow.records.errors import ChatflowError, ProcessDied, Refused
from chatflow.records.events import TaskKind
from chatflow.records.shortage import SHORTER_ROWS, Shortage
from chatflow.runtime.messages import Failure
from chatflow.storage.checkpoints import Damaged

_PEER_GONE = re.compile(r"gloo|NCCL|TCPStore", re.IGNORECASE)
# NCCL's errors that would come again after a restart, since they are not about a peer.
_MISUSED = re.compile(r"ncclInvalidUsage|ncclInvalidArgument")
_NO_PEER_ACCESS = re.compile(r"peer access is not supported|Cuda failure 217", re.IGNORECASE)
_PEER_ACCESS_ADVICE = (
    "These GPUs cannot reach each other's memory, which NCCL does not notice because a worker sees only its own. "
    'Set NCCL_P2P_DISABLE: "1" under the env of every model.'
)


def describe_failure(error: BaseException, model: str | None, task: TaskKind | None) -> Failure:
    message = str(error) if isinstance(error, ChatflowError) else user_traceback(error)
    if _NO_PEER_ACCESS.search(str(error)):
        return Failure("failed", f"{message}\n{_PEER_ACCESS_ADVICE}")
    if is_out_of_memory(error):
        if model is None:
            return Failure("failed", f"{message}\nOut of memory: {memory_advice(model, task)}.")
        return Failure("memory", message, shortage=blamed(error))
    if isinstance(error, ProcessDied):
        return Failure("lost", message)
    if isinstance(error, Damaged) and task is TaskKind.RESTORE:
        return Failure("damaged", message)
    if isinstance(error, ChatflowError):
        return Failure("refused" if isinstance(error, Refused) else "failed", message)
    in_collective = isinstance(error, torch.distributed.DistError) or (
        isinstance(error, RuntimeError) and _PEER_GONE.search(str(error))
    )
    return Failure("peer" if in_collective and not _MISUSED.search(str(error)) else "failed", message)


def memory_advice(model: str | None, task: TaskKind | None) -> str:
    key = f"models.{model}"
    if model is None:
        return "lower data.prompts_per_step, or raise schedule.chunks"
    if task is TaskKind.GENERATE:
        return f"lower {key}.kv_cache_tokens or {key}.micro_batch_tokens"
    if task is TaskKind.TRAIN:
        return f"lower {key}.micro_batch_tokens, set {key}.activation_checkpointing, or raise {key}.parallel.zero"
    if task in (TaskKind.CALL, TaskKind.SYNC):
        return f"lower {key}.micro_batch_tokens"
    return f"put fewer models in the pool of {key}, or raise {key}.parallel.zero"


def describe_shortage(name: str, model: ModelConfig, shortage: Shortage, task: TaskKind | None) -> str:
    """What did not fit although no budget can shrink it, and the ways out."""
    key = f"models.{name}"
    ways = [way.format(model=key) for way in shortage.ways_out]
    if shortage.what:
        problem = f"{shortage.what} does not fit, and no budget can shrink it"
    elif shortage.key:
        problem = f"the call does not fit even with a {key}.{shortage.key} of 1"
        ways += ["lower data.prompts_per_step", "raise schedule.chunks"]
    else:
        problem = f"the state of {name} itself does not fit, and no budget can shrink it{_state_size(name, model)}"
    if model.optimizer and shortage.what and task is TaskKind.TRAIN and not model.activation_checkpointing:
        ways.append(f"set {key}.activation_checkpointing")
    if shortage.what and SHORTER_ROWS in shortage.ways_out and task is TaskKind.TRAIN:
        ways.append(f"share each row's tokens among devices by {key}.parallel.cp")
    if model.optimizer and model.parallel.zero < 3:
        ways.append(f"raise {key}.parallel.zero on several devices")
    if model.optimizer and not model.lora:
        ways.append(f"train adapters by {key}.lora")
    ways += [f"raise {key}.parallel.tp or pp", "set offload for the other models on its devices"]
    return f"Out of memory: {problem}. Ways out: {'; '.join(ways)}; or give it more memory."


def _state_size(name: str, model: ModelConfig) -> str:
    with suppress(ChatflowError):  # a custom role's path may hold anything
        if model.path and (weights := read_model_info(str(model.path), f"models.{name}.path").shape.parameters()) > 0:
            size = f". Its {weights:,} weights take about {weights * 4 / 1e9:,.3g} GB in float32"
            if model.optimizer and not model.lora:
                times = 2 if model.optimizer.name == "sgd" else 4
                size += f", and {times} times that with their gradients and the optimizer's state"
            return size
    return ""
