"""Estimates the host memory of a rank that runs on a GPU."""

import math

from chatflow.config.degrees import replica_size
from chatflow.models.weight_files import FILE_BYTES
from chatflow.planner import memory
from chatflow.planner.devices import GB
from chatflow.planner.network import NetworkShare

PROCESS_BYTES = 3 * GB  # assumed: torch, CUDA's libraries and NCCL's buffers
EXPORT_BYTES = 2 * FILE_BYTES  # one rank holds a file's weights, and safetensors a copy of them
_UNEVEN = 1.1  # the largest share of a checkpoint over the mean, which `training.balance` allows
_OWN_ENGINE_BYTES = 5 * GB  # assumed: its process, with the compiler that it runs


def host_bytes(network: NetworkShare | None, leaves_device: bool) -> float:
    """The peak of one rank on a GPU. A model's files are mapped, and do not count, since the system can drop them.

    `network` is None for a role of the user's. `leaves_device` says that it offloads for a colocated model.
    """
    if network is None:
        return PROCESS_BYTES
    shape = network.model_info.shape
    largest = shape.width * max(shape.vocabulary, shape.mlp_width * shape.experts)
    # A load, a weight sync and an export each pass whole weights through the host, one after another.
    total = PROCESS_BYTES + 2 * largest * (4 if network.trained else network.itemsize)
    if network.own_engine:
        return total + _OWN_ENGINE_BYTES + (sleeping_bytes(network) if leaves_device else 0)
    return total + memory.zero_offloaded_bytes(network) + (memory.held_bytes(network) if leaves_device else 0)


def host_copy_bytes(network: NetworkShare) -> float:
    """A rank's share of a checkpoint, which it holds on top of its peak while it writes it in the background."""
    lora = network.settings.lora and network.settings.optimizer
    weights = network.trained * network.tp * network.pp if lora else network.parameters
    ranks = network.dp * replica_size(network)
    return 4 * (1 + network.moments) * weights / ranks * (_UNEVEN if ranks > 1 else 1)


def sleeping_bytes(network: NetworkShare) -> float:
    """vLLM sleeps with each of its fused weights in pinned memory, whose blocks torch rounds up to a power of two.

    It needs none before a sync, but it also sleeps before its first call and between two calls, and torch keeps them.
    """
    shape, mlp = network.model_info.shape, network.model_info.shape.mlp_width * network.model_info.shape.experts

    def pinned(rows: int) -> float:
        return 2.0 ** math.ceil(math.log2(rows * shape.width * network.itemsize / network.tp))

    layer = [shape.query_width + 2 * shape.key_width, shape.query_width, (2 if shape.gated else 1) * mlp, mlp]
    return network.layers * sum(map(pinned, layer)) + (1 if shape.tied else 2) * pinned(shape.vocabulary)
