"""Trains one module by DeepSpeed, with the same result in any layout and at any ZeRO stage."""

import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from chatflow.config.schema import ModelConfig, OptimizerConfig
from chatflow.flow.call import show_progress
from chatflow.models.lazy import materialize
from chatflow.parallel.experts import holders, is_divided
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.sharding import Sharding
from chatflow.records.errors import Refused
from chatflow.training.backend import Action, Update
from chatflow.training.deepspeed.saved_weights import save_no_experts
from chatflow.training.deepspeed.schedule import one_f_one_b
from chatflow.training.deepspeed.settings import offloads, running_stage
from chatflow.training.deepspeed.shards import GRADIENT, ZeroShards
from chatflow.training.deepspeed.startup import BUCKET_ELEMENTS, build_optimizer, start_deepspeed
from chatflow.training.weights import Weights


class DeepSpeedBackend(Weights):
    """The `TrainBackend` that shards and steps by DeepSpeed's ZeRO.

    Every method is a collective: all ranks of the mesh call it, in the same order.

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
        sharding, settings = Sharding(module, mesh), settings or {}
        self._trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not self._trained:
            raise Refused(f"{type(module).__name__} has no weights to train; remove the model's optimizer")
        self.module = module
        self.zero_stage = running_stage(zero, mesh.copies.size, dtype == torch.float32, settings)
        self.can_repeat_inference = mesh.replica.size == mesh.ep_size == 1 and self.zero_stage < 3
        # With ZeRO offload, DeepSpeed keeps gradients in buckets and host buffers that `zero_grad` does not clear.
        self.can_repeat_update = mesh.size == 1 and not offloads(settings)
        self._mesh = mesh
        self._max_grad_norm = optimizer.max_grad_norm
        self._dummy_hooks: list[RemovableHandle] = []
        # DeepSpeed makes its masters from weights that it has already rounded. Those in files are not copied here.
        rounded = [p for p in self._trained if dtype != torch.float32 and p.dtype != dtype]
        exact = {parameter: parameter.detach().cpu() for parameter in rounded}
        self._counted = _mark_for_norm(sharding)
        for parameter in module.parameters() if self.zero_stage < 3 else ():
            materialize(parameter, mesh.device, dtype, copy=mesh.model.size > 1)
        self._optimizer = build_optimizer(module, optimizer)
        self._deepspeed = start_deepspeed(
            module,
            self._optimizer,
            stage=self.zero_stage,
            max_grad_norm=optimizer.max_grad_norm,
            mesh=mesh,
            dtype=dtype,
            timeout_seconds=timeout_seconds,
            extra=settings,
        )
        # Its hooks tie it to the weights in ways that the garbage collector cannot see.
        weakref.finalize(self, _destroy, self._deepspeed).atexit = False
        # DeepSpeed would all-reduce among one replica too. With ZeRO offload, that step also moves the gradients.
        self._deepspeed.enable_backward_allreduce = self.zero_stage > 0 and (mesh.copies.size > 1 or offloads(settings))
        self._shards: ZeroShards
        super().__init__(sharding, ZeroShards(self._deepspeed, self.zero_stage, mesh), dtype)
        with self._shards.writing():
            for parameter, weight in exact.items():
                weight = weight.to(mesh.device, torch.float32, copy=True).contiguous()
                self._shards.write(parameter, holders(mesh, parameter).broadcast(weight))
                show_progress()

    @classmethod
    def for_model(
        cls, module: nn.Module, config: ModelConfig, key: str, mesh: Mesh, dtype: torch.dtype, timeout_seconds: float
    ) -> Self:
        """`key` is where `config` stands, for errors."""
        assert config.optimizer
        zero, settings = config.parallel.zero, config.deepspeed
        stage = running_stage(zero, mesh.copies.size, dtype == torch.float32, settings)
        if stage == 3 and not module.one_pass:
            raise Refused(
                f"{key}.parallel.zero: this model runs once for each row, and under stage 3 all ranks must "
                "run it equally often; use stage 2"
            )
        if stage == 3 and not config.activation_checkpointing:
            save_no_experts(module)
        return cls(
            module,
            config.optimizer,
            zero=zero,
            mesh=mesh,
            dtype=dtype,
            timeout_seconds=timeout_seconds,
            settings=settings,
        )

    def forward(self, *arguments: Any) -> Any:
        return self._deepspeed(*arguments)

    def dummies_for_inference(self, micro_batches: int) -> int:
        gathers_weights = self.zero_stage == 3 and not self._shards.whole
        return self._shortfall(micro_batches) if gathers_weights or self._exchanges_tokens else 0

    def dummies_for_update(self, micro_batches: int) -> int:
        if self._shards.whole:
            raise RuntimeError("weights cannot change inside `gathered()`")
        return self._shortfall(micro_batches)

    def schedule(self, micro_batches: int) -> list[Action]:
        stage = self.pipeline_stage
        if stage.count == 1:
            return [Action.FORWARD, Action.BACKWARD] * micro_batches
        return one_f_one_b(micro_batches, stage.count, stage.index)

    @contextmanager
    def accumulating(self, micro_batches: int) -> Iterator[None]:
        self.onload()
        if micro_batches > 1 and self.zero_stage == 0 and self._mesh.device.type == "cpu":
            # The first backward pass would scatter them among its activations, in whose gaps the next ones may not fit.
            self._fill_gradients()
        try:
            yield
        except BaseException:
            self._deepspeed.optimizer.zero_grad()
            raise
        finally:
            while self._dummy_hooks:
                self._dummy_hooks.pop().remove()

    def backward(self, loss: Tensor, *, dummy: bool) -> None:
        if dummy and not self._dummy_hooks:
            # Not the loss times zero: that leaves a NaN a NaN, in the loss or inside the module.
            own = [parameter for parameter in self._trained if not is_divided(parameter)]
            self._dummy_hooks = [parameter.register_hook(torch.zeros_like) for parameter in own]
        if self.sharding.experts:
            self.sharding.experts.discards_gradient = dummy
        scale = self._mesh.copies.size if self.pipeline_stage.last else 1  # DeepSpeed averages over ranks
        self._deepspeed.backward(loss * scale)

    def step(self, lr: float) -> Update:
        for weight in self.sharding.weights:
            if weight.tied and weight.parameter is not None:
                self._mesh.ends.all_reduce(self._shards.gradient(weight.parameter))
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        norm = self._step_sharded() if self.zero_stage else self._step_replicated()
        return Update(norm, skipped=False) if math.isfinite(norm) else Update(math.inf, skipped=True)

    def keep_gradients(self) -> None:
        self.onload()
        self._shards.keep_gradients()

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        for weight in self.sharding.weights:
            if weight.trained:
                yield (
                    weight.name,
                    self.sharding.whole(weight, partial(self._shards.read, moment=GRADIENT), torch.float32),
                )

    def gathered(self) -> AbstractContextManager[None]:
        """Inside, `module` has what ZeRO-3 had sharded, and each replica may call it as often as it likes."""
        self.onload()
        return self.sharding.experts.independent_passes() if self.sharding.experts else self._shards.gathered()

    def _shortfall(self, micro_batches: int) -> int:
        return int(self._mesh.max([micro_batches])[0]) - micro_batches

    def _step_replicated(self) -> float:
        """Stage 0, where DeepSpeed would not look for a non-finite gradient, and would clip in two passes."""
        self._fill_gradients()
        if self._mesh.copies.size > 1:
            self._deepspeed.buffered_allreduce_fallback(elements_per_buffer=BUCKET_ELEMENTS)
        norm = _norm([self._shards.gradient(each) for each in self._counted if not is_divided(each)])
        if self.sharding.experts:
            own = _norm([self._shards.gradient(each) for each in self._counted if is_divided(each)])
            square = torch.tensor(own, dtype=torch.float64, device=self._mesh.device).square()
            norm = math.hypot(norm, float(self._mesh.expert.all_reduce(square).sqrt()))
        if self._mesh.model.size > 1:
            square = torch.tensor(norm, dtype=torch.float64, device="cpu").square()
            norm = float(self._mesh.model_cpu.all_reduce(square).sqrt())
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
        if self.zero_stage == 1 and self._trained[0].dtype == torch.float32:
            self._fill_gradients()
        self._deepspeed.step()
        return float(self._deepspeed.get_global_grad_norm()) if self._deepspeed.was_step_applied() else math.inf

    def _fill_gradients(self) -> None:
        """Gives an unused weight a zero gradient, so that it decays and is reduced as in any other layout."""
        for parameter in self._trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


def _mark_for_norm(sharding: Sharding) -> list[nn.Parameter]:
    """The parameters that enter the gradient's norm on this rank. DeepSpeed is told by its attributes."""
    counted = []
    for weight in sharding.weights:
        if weight.trained and weight.parameter is not None:
            counts = sharding.is_first_holder(weight)
            vars(weight.parameter).update(model_parallel=counts, ds_pipe_replicated=not counts)
            counted += [weight.parameter] * counts
    return counted


def _norm(gradients: list[Tensor]) -> float:
    if not gradients:
        return 0.0
    if gradients[0].is_cuda:
        return float(nn.utils.get_total_norm(gradients))
    # Row by row: over a whole matrix the CPU kernel uses one thread, and one float32 sum that drifts.
    rows = [torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients]
    return float(torch.linalg.vector_norm(torch.cat(rows), dtype=torch.float64))


def _destroy(engine: Any) -> None:
    """An error's traceback can keep a backend beyond its run's process group, which DeepSpeed asks for only to log."""
    with suppress(*(() if torch.distributed.is_initialized() else (AssertionError,))):
        engine.destroy()
