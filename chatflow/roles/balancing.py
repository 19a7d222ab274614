"""An update of a mixture of experts: the routers' balancing loss over all its tokens, and the metrics of the load."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from chatflow.flow.call import log
from chatflow.models.rows import TokenRow
from chatflow.parallel.mesh import Mesh

if TYPE_CHECKING:
    from chatflow.models.routers import Routers


def as_balanced(rows: Sequence[TokenRow]) -> list[TokenRow]:
    """The rows with all their tokens to be run, since the balancing loss also counts those after the last read."""
    return [replace(row, whole=True, branches=tuple(as_balanced(row.branches))) for row in rows]


@contextmanager
def balancing(routers: "Routers", mesh: Mesh, run_without_gradients: Callable[[], object]) -> Iterator[None]:
    """Surrounds one optimizer step. A collective.

    The loss is `experts * sum(share * probability)`, where an expert's share of the choices and its mean probability
    are taken over all layers and all the update's tokens. It is linear in the probabilities once the shares are known,
    so a first run of the micro-batches finds the shares, and each backward pass then adds its own tokens' gradient.
    """
    pull, loss = None, None
    if routers.loss_weight:
        with routers.tallying(mesh.device, survey=True) as survey:
            run_without_gradients()
        choices, probabilities = _total(torch.stack([survey.choices, survey.probabilities]), mesh)
        count = choices.sum().clamp(min=1) / routers.top_k  # tokens times layers
        slope = routers.experts * choices / count**2
        loss = float(slope @ probabilities)
        pull = (slope * routers.loss_weight * mesh.copies.size).float()  # the backend averages over those ranks
    with routers.tallying(mesh.device, pull=pull) as tally:
        yield
    load = _total(tally.load, mesh).cpu()
    load = load[load.sum(1) > 0]  # dense layers have none
    if mesh.rank == 0 and loss is not None:
        log("router_loss", loss)
    if mesh.rank == 0 and len(load):
        busiest = load.amax(1) / load.mean(1)
        log("expert_load", busiest)
        log("expert_load_max", busiest.max())
        log("experts_idle", (load == 0).flatten())


def _total(sums: Tensor, mesh: Mesh) -> Tensor:
    """Over the ranks with other tokens or other layers. Those of a tensor group have the same."""
    return mesh.pipeline.all_reduce(mesh.copies.all_reduce(sums))
