"""Turns a worker's exception into what the user is told."""

import re

import torch

from chatflow.config.source import user_traceback
from chatflow.records.errors import ChatflowError, Refused
from chatflow.records.events import TaskKind
from chatflow.runtime.messages import Failure

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)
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
    if isinstance(error, ChatflowError):
        return Failure("refused" if isinstance(error, Refused) else "failed", message)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return Failure("failed", f"{message}\nOut of memory: {memory_advice(model, task)}.")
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
