"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to them by an all-to-all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from chatflow.flow.call import show_progress
from chatflow.parallel.all_to_all import all_to_all
from chatflow.parallel.forwards import Forward, Replacer, current_forward, replace_forward
from chatflow.parallel.mesh import Axis, Mesh
from chatflow.records.errors import Refused

_DIVIDED = "chatflow_divided_experts"  # marks a parameter


def is_experts(module: nn.Module) -> bool:
    """Whether a module has transformers' common interface for a layer's experts.

    It is called with states, and with each token's choice of experts and their weights. Its own weights are stacked
    along their first dimension.
    """
    # transformers' `use_experts_implementation` sets this attribute, in every supported release.
    return hasattr(module, "is_concatenated") and hasattr(module, "down_proj")


def divisible_weights(decoder: nn.Module, ranks: int, name: str) -> list[nn.Parameter]:
    """The weights of all experts, of which each of so many ranks is to hold a share. `name` is the model's."""
    layers: list[Any] = [module for module in decoder.modules() if is_experts(module)]
    if not layers or any(len(weight) != each.num_experts for each in layers for weight in each.parameters()):
        raise Refused(f"{name} has no layers whose weights are stacked by expert; set parallel.ep to 1")
    if uneven := [each.num_experts for each in layers if each.num_experts % ranks]:
        raise Refused(f"{ranks} ranks cannot evenly share the {uneven[0]} experts of {name}; change parallel.ep")
    return [weight for each in layers for weight in each.parameters()]


def is_divided(parameter: Tensor) -> bool:
    """Whether the parameter holds only this rank's experts."""
    return hasattr(parameter, _DIVIDED)


def holders(mesh: Mesh, parameter: Tensor) -> Axis:
    """The ranks that hold the same values of a parameter, and so sum its gradient and share its optimizer state."""
    return mesh.expert_data if is_divided(parameter) else mesh.copies


class _Turn(IntEnum):
    """What a replica wants of one round in `ExpertParallel.independent_passes`."""

    DONE = 0
    WAITING = 1
    PASS = 2


class ExpertParallel:
    """The exchange of tokens among the ranks of an expert group, for a decoder whose experts have been cut.

    Every pass through the decoder takes the whole group, so its ranks must run equally many, except inside
    `independent_passes`.
    """

    def __init__(self, decoder: nn.Module, mesh: Mesh) -> None:
        self._decoder, self._mesh, self._axis = decoder, mesh, mesh.expert
        self._layers: list[Any] = [module for module in decoder.modules() if is_experts(module)]
        self.independent = False
        """Whether `independent_passes` is in force."""
        self.discards_gradient = False
        """Set for a dummy's backward pass. Its tokens then send the experts zeros, while other ranks' still count."""
        for experts in self._layers:
            experts.num_experts //= self._axis.size
            forward = partial(self._run, experts, current_forward(experts))
            replace_forward(experts, forward, Replacer.EXPERT_PARALLEL)
            for parameter in experts.parameters():
                vars(parameter)[_DIVIDED] = True

    @contextmanager
    def independent_passes(self) -> Iterator[None]:
        """Inside, each replica runs as many passes without gradients as it likes. The whole group enters together.

        The passes go in rounds. A replica that leaves goes on running its experts for the others, until all have left.
        """
        if self.independent:
            yield
            return

        def before_pass(*_: Any) -> None:
            self._agree(_Turn.PASS)

        self.independent = True
        try:
            with self._decoder.register_forward_pre_hook(before_pass):
                yield
            while self._round_without_tokens(_Turn.DONE) is not _Turn.DONE:
                pass
        finally:
            self.independent = False

    def serve_while(self, idle: Callable[[], bool]) -> None:
        """Runs this replica's experts for others while it has nothing to compute, as when its episodes are waiting.

        It takes part in one round at least, and returns once no replica has a pass or `idle` is false. All ranks of the
        replica call it, and only the first asks `idle`.
        """
        replica = self._mesh.replica_cpu
        while self._round_without_tokens(_Turn.WAITING) is _Turn.PASS:
            if not replica.broadcast(torch.tensor([replica.index == 0 and idle()], device="cpu")):
                return

    def _agree(self, own: _Turn) -> _Turn:
        """Begins a round, and gives the most that any rank wants of it."""
        turn = torch.tensor([int(own)], device=self._mesh.device)
        dist.all_reduce(turn, dist.ReduceOp.MAX, self._axis.group)
        return _Turn(int(turn))

    @torch.no_grad()
    def _round_without_tokens(self, own: _Turn) -> _Turn:
        turn = self._agree(own)
        for experts in self._layers if turn is _Turn.PASS else ():
            weight = experts.down_proj
            states = weight.new_empty(0, weight.shape[2 if experts.is_transposed else 1])
            current_forward(experts)(states, weight.new_empty(0, 1, dtype=torch.int64), weight.new_empty(0, 1))
        if turn is _Turn.PASS:  # rounds in which all replicas wait would hide an episode that hangs
            show_progress()
        return turn

    def _run(
        self, experts: Any, own_experts: Forward, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        """Sends a copy of each token to each of its experts, and weighs what comes back."""
        axis, (tokens, top_k), own = self._axis, top_k_index.shape, experts.num_experts
        chosen, order = top_k_index.flatten().sort(stable=True)
        counts = chosen.new_zeros(2, axis.size, own)  # sent and received, by rank and by that rank's expert
        counts[0].view(-1).scatter_add_(0, chosen, torch.ones_like(chosen))
        dist.all_to_all_single(counts[1], counts[0], group=axis.group)
        sent, received = counts.sum(2).tolist()
        states = all_to_all(hidden_states.index_select(0, order // top_k), sent, received, axis)

        ids = torch.arange(own, device=chosen.device).repeat(axis.size)
        ids = ids.repeat_interleave(counts[1].flatten(), output_size=len(states))
        if not len(states):  # the backward pass must still come this way, and give the experts a gradient
            states, ids = nn.functional.pad(states, (0, 0, 0, 1)), ids.new_zeros(1)
        results = own_experts(states, ids[:, None], top_k_weights.new_ones(len(ids), 1))[: sum(received)]

        results = all_to_all(results, received, sent, axis)
        if results.requires_grad:
            results.register_hook(self._unless_discarded)
        results = results.index_select(0, order.argsort()).view(tokens, top_k, results.shape[1])
        weighted: Tensor = (results * top_k_weights[..., None]).sum(1)
        return weighted.to(hidden_states.dtype)

    def _unless_discarded(self, gradient: Tensor) -> Tensor:
        return torch.zeros_like(gradient) if self.discards_gradient else gradient
