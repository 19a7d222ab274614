"""Tells DeepSpeed which parameters are divided experts, so that ZeRO reduces and shards them among their holders."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from chatflow.parallel.experts import is_divided
from chatflow.parallel.mesh import Mesh

_GROUP = "experts"


@contextmanager
def declared_experts(module: nn.Module, optimizer: torch.optim.Optimizer, mesh: Mesh) -> Iterator[None]:
    """Surrounds DeepSpeed's start. Divided experts must be in parameter groups of their own."""
    from deepspeed.utils import groups

    divided = [parameter for parameter in module.parameters() if is_divided(parameter)]
    # These are process-wide, so a model without experts clears them.
    groups._EXPERT_PARALLEL_GROUP = {_GROUP: mesh.expert.group or dist.group.WORLD} if divided else {}
    groups._EXPERT_DATA_PARALLEL_GROUP = {_GROUP: mesh.expert_data.group or dist.group.WORLD} if divided else {}
    groups.expert_tensor_parallel_world_size = mesh.model.size if divided else 1  # it sums their norms over these too
    for parameter in divided:
        vars(parameter).update(allreduce=False, group_name=_GROUP)
    trained = [group for group in optimizer.param_groups if is_divided(group["params"][0])]
    for group in trained:
        group.update(moe=True, name=_GROUP)
    if not trained:
        yield
        return
    module.add_module(_GROUP, _marker(len(divided[0]) * mesh.ep_size))
    try:
        yield
    finally:
        delattr(module, _GROUP)


def _marker(experts: int) -> nn.Module:
    """DeepSpeed looks for parameter groups of experts only in a model that has a module of its own class."""
    from deepspeed.moe.layer import MoE

    marker: Any = MoE.__new__(MoE)
    nn.Module.__init__(marker)
    marker.num_experts, marker.set_deepspeed_parallelism = experts, lambda *_: None
    found: nn.Module = marker
    return found
