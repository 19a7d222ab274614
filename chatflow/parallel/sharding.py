"""Which rank of a replica holds which part of each weight, and whole tensors to and from those parts."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from chatflow.parallel import tensor
from chatflow.parallel.cuts import Box, Cut
from chatflow.parallel.decoder import find_decoder
from chatflow.parallel.deferred import settle
from chatflow.parallel.experts import ExpertParallel, divisible_weights
from chatflow.parallel.mesh import Axis, Mesh
from chatflow.parallel.parts import Region
from chatflow.parallel.pipeline import Stage
from chatflow.parallel.tensor_plan import plan_blocks
from chatflow.records.errors import Refused


@dataclass(frozen=True, eq=False)
class Weight:
    """One weight of the whole model."""

    name: str
    shape: torch.Size
    trained: bool
    parameter: nn.Parameter | None
    """This rank's part, if its stage has the weight."""
    cuts: tuple[Cut, ...] = ()
    """How the ranks of a stage divide it. Each cut is along another dimension."""
    holder: int = 0
    """The index on the pipeline's axis of a stage that has it."""
    tied: bool = False
    """Whether the pipeline's two ends each have a copy."""
    cut_along: int | None = None
    """The dimension along which tensor parallelism divides a layer's weight, in this layout or in another."""


class Sharding:
    """The tensor, pipeline and expert sharding of a network. It cuts the network down to this rank's part, in place.

    The network is a `Pretrained`, or in a replica of one rank, any module.
    """

    def __init__(self, module: Any, mesh: Mesh) -> None:
        self._mesh = mesh
        self.stage = Stage(mesh.pipeline)
        self.experts: ExpertParallel | None = None
        self.set_aside: tuple[str, ...] = getattr(module, "set_aside", ())
        """How the names of weights begin that the model has apart from these, and that never change."""
        along = _tensor_dimensions(module)
        self.weights = [
            Weight(name, p.shape, p.requires_grad, p, cut_along=along.get(p)) for name, p in module.named_parameters()
        ]
        """In the whole model's order. A tied weight comes once."""
        places = {weight.parameter: i for i, weight in enumerate(self.weights)}
        names = {name: places[p] for name, p in module.named_parameters(remove_duplicate=False)}
        if mesh.model.size > 1:
            with module.checked_split(mesh, self.stage):
                self._split(module)
        elif mesh.ep_size > 1:
            self._split(module)
        for parameter in module.parameters():
            settle(parameter)
        if mesh.replica.size * mesh.ep_size > 1:
            module.set_parallelism(mesh, self.stage)
        self.by_name = {name: self.weights[place] for name, place in names.items()}
        """A tied weight comes under each of its names."""

    def shard(self, weight: Weight, whole: Tensor) -> Tensor:
        """This rank's part. It is a view, unless the weight is fused from several."""
        for cut in weight.cuts:
            whole = cut.take(whole)
        return whole

    def regions(self, weight: Weight) -> tuple[Region, ...] | None:
        """What this rank holds of a weight. None is all of it."""
        if weight.parameter is None:
            return ()
        views = [torch.empty(weight.shape, device="meta")]
        for cut in weight.cuts:
            views = [view.narrow(cut.dimension, each.start, len(each)) for view in views for each in cut.ranges()]
        return None if sum(view.numel() for view in views) == weight.shape.numel() else tuple(map(Region.of, views))

    def shard_box(self, weight: Weight) -> Box:
        """All indices of this rank's part, counted from 0."""
        lengths = dict(enumerate(weight.shape)) | {cut.dimension: sum(map(len, cut.ranges())) for cut in weight.cuts}
        return tuple(map(range, lengths.values()))

    def locate(self, weight: Weight, pieces: Iterable[tuple[Box, Tensor]]) -> list[tuple[Box, Tensor]]:
        """Boxes of this rank's part with their values, as boxes of the whole weight with views of those values."""
        for cut in weight.cuts:
            pieces = [located for box, values in pieces for located in cut.locate(box, values)]
        return list(pieces)

    def whole(self, weight: Weight, read: Callable[[nn.Parameter], Tensor], dtype: torch.dtype) -> Tensor:
        """What `read` gives for each part, joined on every rank. A collective."""
        mesh = self._mesh
        if weight.parameter is None or weight.holder != mesh.pp_rank:
            whole = torch.empty(weight.shape, dtype=dtype, device=mesh.device)
        else:
            whole = read(weight.parameter).to(mesh.device, dtype).contiguous()
            for cut in weight.cuts:
                whole = cut.join(whole).contiguous()
        return mesh.pipeline.broadcast(whole, weight.holder)

    def is_first_holder(self, weight: Weight) -> bool:
        """Whether this rank's part is the one that counts, where several ranks of a replica have the same."""
        mesh = self._mesh
        copies = next((cut.copies for cut in weight.cuts if cut.axis is mesh.tensor), mesh.tp_size)
        return weight.holder == mesh.pp_rank and mesh.tp_rank % copies == 0

    def _split(self, module: Any) -> None:
        model, mesh = module.model, self._mesh
        decoder = find_decoder(model)
        assert decoder
        embedding, head = decoder.embedding, model.get_output_embeddings()
        blocks = plan_blocks(decoder, mesh.tensor) if mesh.tp_size > 1 else []
        cuts: dict[nn.Parameter, tuple[Cut, ...]] = {p: (cut,) for block in blocks for p, cut in block.cuts.items()}
        if mesh.tp_size > 1 and not blocks and mesh.rank == 0:
            logging.getLogger("chatflow").warning(
                "%s: its tensor-parallel plan cuts none of its layers, so every rank holds and runs all of them; "
                "set parallel.tp to 1, and shard a trained model with zero: 3",
                model.name_or_path,
            )
        if splits_vocabulary := mesh.tp_size > 1 and module.splits_vocabulary:
            for parameter in (embedding.weight, *(() if head is None else head.parameters())):
                cuts[parameter] = (Cut.even(0, len(parameter), mesh.tensor),)
        by_expert = divisible_weights(decoder.module, mesh.ep_size, model.name_or_path) if mesh.ep_size > 1 else []
        for parameter in by_expert:
            cuts[parameter] = (Cut.even(0, len(parameter), mesh.expert), *cuts.get(parameter, ()))
        tied = mesh.pp_size > 1 and head is not None and head.weight is embedding.weight
        holders = self.stage.keep_own_modules(model, decoder) if mesh.pp_size > 1 else {}
        kept = set(module.parameters())
        for i, weight in enumerate(self.weights):
            parameter = weight.parameter
            assert parameter is not None
            self.weights[i] = weight = replace(
                weight,
                parameter=parameter if parameter in kept else None,
                cuts=cuts.get(parameter, ()),
                holder=holders.get(parameter, 0),
                tied=tied and parameter is embedding.weight,
            )
            if weight.parameter is not None:
                self._keep_shard(parameter, weight.cuts)
        for block in blocks:
            tensor.add_collectives(block, mesh.tensor)
        if splits_vocabulary and self.stage.first:
            tensor.split_lookups(embedding, mesh.tensor)
        if by_expert:
            module.expert_parallel = self.experts = ExpertParallel(decoder.module, mesh)

    def _keep_shard(self, parameter: nn.Parameter, cuts: tuple[Cut, ...]) -> None:
        """Cuts a parameter down to this rank's part, without reading other ranks' experts."""
        by_expert = bool(cuts) and cuts[0].axis is self._mesh.expert
        settle(parameter, self._mesh.expert.share(len(parameter)) if by_expert else None)
        for cut in cuts[by_expert:]:
            parameter.data = cut.take(parameter.data)


def _tensor_dimensions(module: Any) -> dict[nn.Parameter, int]:
    with suppress(AttributeError, NotImplementedError, Refused):  # of a network that cannot be split
        if decoder := find_decoder(module.model):
            blocks = plan_blocks(decoder, Axis())
            return {parameter: cut.dimension for block in blocks for parameter, cut in block.cuts.items()}
    return {}
