"""Trains one module by DeepSpeed, with the same result in any layout and at any ZeRO stage."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from chatflow.config.schema import OptimizerConfig
from chatflow.flow.call import show_progress
from chatflow.models.lazy import materialize
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.sharding import Sharding
from chatflow.records.errors import Refused
from chatflow.training.deepspeed.pipeline import run_passes
from chatflow.training.deepspeed.settings import offloads
from chatflow.training.deepspeed.shards import GRADIENT, Shards
from chatflow.training.deepspeed.startup import BUCKET_ELEMENTS, build_optimizer, effective_stage, start_deepspeed
from chatflow.training.weights import Weights

B = TypeVar("B")
T = TypeVar("T")
Forward = Callable[..., Any]
"""Runs the module through DeepSpeed."""


@dataclass(frozen=True)
class Update:
    grad_norm: float
    """The norm of the whole gradient, before clipping. Infinite where the update was skipped."""
    skipped: bool
    """The gradient was not finite, and nothing changed."""


class Engine(Weights):
    """Every method is a collective: all ranks of the mesh call it, in the same order.

    The module arrives whole, and is cut to this rank's part. With `dtype` bfloat16 it computes in that, while
    master weights and summed gradients stay float32. Under ZeRO-3, all ranks must call the same submodules in
    a pass. `settings` are further ones for DeepSpeed.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: OptimizerConfig,
        *,
        zero: int,
        mesh: Mesh,
        dtype: torch.dtype,
        timeout_seconds: float,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if dtype not in (torch.float32, torch.bfloat16):
            raise Refused(f"cannot train in {dtype}; set the model's dtype to float32 or bfloat16")
        split, settings = Sharding(module, mesh), settings or {}
        self._trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not self._trained:
            raise Refused(f"{type(module).__name__} has no weights to train; remove the model's optimizer")
        self.module = module
        self.stage = effective_stage(zero, mesh, dtype, settings)
        self._mesh = mesh
        self._max_grad_norm = optimizer.max_grad_norm
        self._on_update: Callable[[Update], None] = lambda _: None
        # DeepSpeed makes its masters from weights that it has already rounded. Those in files are not copied here.
        rounded = [p for p in self._trained if dtype != torch.float32 and p.dtype != dtype]
        exact = {parameter: parameter.detach().cpu() for parameter in rounded}
        self._counted = _mark_for_norm(split)
        for parameter in module.parameters() if self.stage < 3 else ():
            materialize(parameter, mesh.device, dtype, copy=mesh.replica.size > 1)
        self._optimizer = build_optimizer(module, optimizer)
        self._deepspeed = start_deepspeed(
            module,
            self._optimizer,
            stage=self.stage,
            max_grad_norm=optimizer.max_grad_norm,
            mesh=mesh,
            dtype=dtype,
            timeout_seconds=timeout_seconds,
            extra=settings,
        )
        # Its hooks tie it to the weights in ways that the garbage collector cannot see.
        weakref.finalize(self, self._deepspeed.destroy).atexit = False
        # DeepSpeed would all-reduce among one replica too. With ZeRO offload, that step also moves the gradients.
        self._deepspeed.enable_backward_allreduce = self.stage > 0 and (mesh.dp_size > 1 or offloads(settings))
        self._shards: Shards
        super().__init__(split, Shards(self._deepspeed, self.stage, mesh), dtype)
        with self._shards.writing():
            for parameter, weight in exact.items():
                weight = weight.to(mesh.device, torch.float32, copy=True).contiguous()
                self._shards.write(parameter, mesh.data.broadcast(weight))
                show_progress()

    def update(self, batches: Sequence[B], loss: Callable[[Forward, B], Tensor], filler: B, lr: float) -> Update:
        """One optimizer step on the sum of `loss` over every rank's `batches`.

        A rank with fewer batches than another runs `filler`, whose gradient is discarded. If no rank has
        any, nothing changes. On a pipeline's stage before the last, `loss` gives the states to hand on.
        """
        if self._shards.whole:
            raise RuntimeError("weights cannot change inside `gathered()`")
        fillers = self._shortfall(batches)
        if not batches and not fillers:
            return Update(0.0, skipped=False)
        self.onload()
        try:
            self._accumulate([*batches, *[filler] * fillers], len(batches), loss)
        except BaseException:
            self._deepspeed.optimizer.zero_grad()
            raise
        for weight in self.split.weights:
            if weight.tied and weight.parameter is not None:
                self._mesh.ends.all_reduce(self._shards.gradient(weight.parameter))
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        norm = self._step_sharded() if self.stage else self._step_replicated()
        update = Update(norm, skipped=False) if math.isfinite(norm) else Update(math.inf, skipped=True)
        self._on_update(update)
        return update

    def watch_updates(self, on_update: Callable[[Update], None]) -> None:
        """Calls `on_update` after each update, where it may read `gradients`. That takes 4 more bytes a weight."""
        self.onload()
        self._shards.keep_gradients()
        self._on_update = on_update

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """The whole gradients of the latest update that was watched, as the optimizer got them."""
        for weight in self.split.weights:
            if weight.trained:
                yield weight.name, self.split.whole(weight, partial(self._shards.read, moment=GRADIENT), torch.float32)

    def infer(self, batches: Sequence[B], run: Callable[[Forward, B], T], filler: B) -> list[T]:
        """`run` on each of this rank's `batches`, without gradients."""
        self.onload()
        fillers = self._shortfall(batches) if self.stage == 3 and not self._shards.whole else 0
        with torch.no_grad():
            results = [run(self._deepspeed, batch) for batch in batches]
            for _ in range(fillers):
                run(self._deepspeed, filler)
        return results

    def gathered(self) -> AbstractContextManager[None]:
        """Inside, `module` has what ZeRO-3 had sharded, and each replica may call it as often as it likes."""
        self.onload()
        return self._shards.gathered()

    def _shortfall(self, batches: Sequence[B]) -> int:
        return int(self._mesh.max([len(batches)])[0]) - len(batches)

    def _accumulate(self, batches: Sequence[B], real: int, loss: Callable[[Forward, B], Tensor]) -> None:
        """Sums the gradients of the first `real` batches. The others only keep the ranks in step."""
        stage = self.split.stage
        scale = self._mesh.dp_size if stage.last else 1  # DeepSpeed averages over ranks

        def forward(index: int) -> Tensor:
            return loss(self._deepspeed, batches[index])

        def backward(index: int, value: Tensor) -> None:
            if index == real:
                # Not the loss times zero: that leaves a NaN a NaN, in the loss or inside the module.
                for parameter in self._trained:
                    hooks.enter_context(parameter.register_hook(torch.zeros_like))
            self._deepspeed.backward(value * scale)

        with ExitStack() as hooks:
            if stage.count > 1:
                run_passes(stage, len(batches), forward, backward)
            else:
                for index in range(len(batches)):
                    backward(index, forward(index))

    def _step_replicated(self) -> float:
        """Stage 0, where DeepSpeed would not look for a non-finite gradient, and would clip in two passes."""
        self._fill_gradients()
        if self._mesh.dp_size > 1:
            self._deepspeed.buffered_allreduce_fallback(elements_per_buffer=BUCKET_ELEMENTS)
        norm = _norm([self._shards.gradient(parameter) for parameter in self._counted])
        if self._mesh.replica.size > 1:
            square = torch.tensor(norm, dtype=torch.float64, device="cpu").square()
            norm = float(self._mesh.replica_cpu.all_reduce(square).sqrt())
        if not math.isfinite(norm):
            self._deepspeed.zero_grad()
            return norm
        excess = (norm + 1e-6) / (self._max_grad_norm or math.inf)
        # A fused optimizer divides the gradients by this as it reads them.
        scale = torch.tensor(excess, dtype=torch.float32, device=self._mesh.device) if excess > 1 else None
        self._optimizer.grad_scale = scale  # type: ignore[attr-defined]
        self._deepspeed.step()
        return norm

    def _step_sharded(self) -> float:
        if self.stage == 1 and self._trained[0].dtype == torch.float32:
            self._fill_gradients()
        self._deepspeed.step()
        return float(self._deepspeed.get_global_grad_norm()) if self._deepspeed.was_step_applied() else math.inf

    def _fill_gradients(self) -> None:
        """Gives an unused weight a zero gradient, so that it decays and is reduced as in any other layout."""
        for parameter in self._trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


def _mark_for_norm(split: Sharding) -> list[nn.Parameter]:
    """The parameters that enter the gradient's norm on this rank. DeepSpeed is told by its attributes."""
    counted = []
    for weight in split.weights:
        if weight.trained and weight.parameter is not None:
            counts = split.counts(weight)
            vars(weight.parameter).update(model_parallel=counts, ds_pipe_replicated=not counts)
            counted += [weight.parameter] * counts
    return counted


def _norm(gradients: list[Tensor]) -> float:
    if gradients[0].is_cuda:
        return float(nn.utils.get_total_norm(gradients))
    # Row by row: over a whole matrix the CPU kernel uses one thread, and one float32 sum that drifts.
    rows = [torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients]
    return float(torch.linalg.vector_norm(torch.cat(rows), dtype=torch.float64))
