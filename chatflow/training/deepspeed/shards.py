"""A rank's parameters in and out of DeepSpeed's shards, whatever the ZeRO stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from chatflow.parallel.experts import holders
from chatflow.parallel.mesh import Mesh
from chatflow.training.offload import tensors_in

MOMENTS = ("exp_avg", "exp_avg_sq")
GRADIENT = "gradient"
"""The `moment` by which the latest gradient is read, once `ZeroShards.keep_gradients` has been called."""


class ZeroShards:
    """This rank's share of the master weights and of AdamW's state.

    `moment` is one of `MOMENTS`, or None for the weight. `read` and `write_span` are collectives.
    """

    def __init__(self, engine: Any, stage: int, mesh: Mesh) -> None:
        self._engine, self._stage, self._mesh = engine, stage, mesh
        self._optimizer: torch.optim.Optimizer = engine.basic_optimizer
        self.whole = False
        """Whether `gathered` is in force."""
        self.moments = MOMENTS if isinstance(self._optimizer, torch.optim.AdamW) else ()
        if self.moments:
            self._create_moments()

    @property
    def step(self) -> int:
        """How many updates AdamW has made."""
        return int(next(iter(self._optimizer.state.values()))["step"])

    @step.setter
    def step(self, step: int) -> None:
        for state in self._optimizer.state.values():
            state["step"].fill_(step)

    def tensors(self) -> Iterator[Tensor]:
        """All that the weights and the optimizer hold between steps. The gradients among it are zeros."""
        self._release()
        if self._stage == 3:  # it leaves the last update's in place, for the next to overwrite
            for gradients in self._engine.optimizer.grad_partitions_flat_buffers.values():
                gradients.zero_()
        parameters = [getattr(p, "ds_tensor", p) for p in self._engine.module.parameters()]
        return tensors_in([parameters, self._optimizer.state, vars(self._engine.optimizer)])

    def computing(self, parameter: nn.Parameter) -> Tensor:
        """The parameter in the compute dtype."""
        if self._stage < 3 or self.whole:
            return parameter.detach()
        sharded: Any = parameter
        shares = self._mesh.copies.gather(sharded.ds_tensor.detach().to(self._mesh.device))
        return shares.flatten()[: sharded.ds_numel].view(sharded.ds_shape)

    def gradient(self, parameter: nn.Parameter) -> Tensor:
        """Where stages 0 and 1 accumulate a gradient, until the step reduces it."""
        gradient = parameter.grad if parameter.dtype == torch.float32 else vars(parameter)["_hp_grad"]
        assert isinstance(gradient, Tensor)
        return gradient

    def read(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        """The whole parameter or moment in float32, which may not be a copy."""
        from deepspeed import utils

        if not parameter.requires_grad:  # it has no master
            return self.computing(parameter).float()
        if self._stage == 0:
            value: Tensor = self._optimizer.state[parameter][moment] if moment else parameter
        elif holders(self._mesh, parameter).size == 1:  # DeepSpeed's getters would still run a collective
            value = self._only_share(parameter, moment)
        elif moment:
            value = utils.safe_get_full_optimizer_state(parameter, moment)
        else:
            value = utils.safe_get_full_fp32_param(parameter)
        return value.detach()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Surrounds calls to `write`."""
        if self.whole:
            raise RuntimeError("weights cannot change inside `gathered()`")
        self._release()  # a whole copy that ZeRO-3 has kept would go stale
        with torch.no_grad():
            yield

    def write(self, parameter: nn.Parameter, value: Tensor, moment: str | None = None) -> None:
        from deepspeed import utils

        if self._stage == 0:
            (self._optimizer.state[parameter][moment] if moment else parameter).copy_(value)
            return
        if self._stage == 3:
            return self._write_share(parameter, value.flatten()[self.span(parameter)], moment)
        if moment:
            utils.safe_set_full_optimizer_state(parameter, value.contiguous(), moment)
            return
        parameter.copy_(value)
        if parameter.requires_grad:
            utils.safe_set_full_fp32_param(parameter, value.contiguous())

    def span(self, parameter: Any) -> slice:
        """This rank's elements in ZeRO's partition. The holders of what ZeRO leaves whole share it equally."""
        if self._stage == 3:
            length, rank = len(parameter.ds_tensor), self._mesh.copies.index
            return slice(min(length * rank, parameter.ds_numel), min(length * (rank + 1), parameter.ds_numel))
        if not self._has_master(parameter):
            return holders(self._mesh, parameter).share(parameter.numel())
        if parameter._hp_mapping is None:
            return slice(0, 0)
        address = parameter._hp_mapping.lp_fragment_address
        return slice(address.start, address.start + address.numel)

    def read_span(self, parameter: Any, moment: str | None = None) -> Tensor:
        span = self.span(parameter)
        if self._stage == 3:
            share: Tensor = parameter.ds_tensor
            if parameter.requires_grad:
                share = self._engine.optimizer.get_local_fp32_param(parameter, moment)
            return share.detach()[: span.stop - span.start]
        if self._has_master(parameter):
            fragment: Tensor = parameter._hp_mapping.get_hp_fragment(moment)
            return fragment.detach()
        whole: Tensor = self._optimizer.state[parameter][moment] if moment else parameter
        return whole.detach().flatten()[span]

    def write_span(self, parameter: Any, values: Tensor, moment: str | None = None) -> None:
        mesh = self._mesh
        if self._stage == 3:
            return self._write_share(parameter, values, moment)
        if not self._has_master(parameter):
            joined = holders(mesh, parameter).concatenate(values.to(mesh.device), parameter.numel(), 0)
            return self.write(parameter, joined.view(parameter.shape), moment)
        if len(values):
            self.read_span(parameter, moment).copy_(values)
        if not moment:  # each rank computes with the whole weight. Adding -0.0 leaves every number as it is
            joined = torch.full([parameter.numel()], -0.0, dtype=torch.float32, device=mesh.device)
            joined[self.span(parameter)] = values
            parameter.copy_(holders(mesh, parameter).all_reduce(joined).view(parameter.shape))

    def _has_master(self, parameter: nn.Parameter) -> bool:
        return self._stage > 0 and parameter.requires_grad

    def _write_share(self, parameter: Any, values: Tensor, moment: str | None) -> None:
        """At stage 3, where DeepSpeed's setters of whole tensors fail unless the ranks divide the size."""
        from deepspeed import utils

        share = nn.functional.pad(values, (0, len(parameter.ds_tensor) - len(values)))
        if moment:
            utils.safe_set_local_optimizer_state(parameter, share, moment)
            return
        parameter.ds_tensor.copy_(share)
        if parameter.requires_grad:
            utils.safe_set_local_fp32_param(parameter, share)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Whole weights on this rank, in a module that runs without collectives."""
        from deepspeed import zero

        if self.whole:
            yield
            return
        self._release()
        self.whole = True
        try:
            with zero.GatheredParameters(self._engine.module.parameters()), self._hooks_suspended():
                yield
        finally:
            self.whole = False

    def _only_share(self, parameter: Any, moment: str | None) -> Tensor:
        """A master or a moment where one replica has all of it."""
        if self._stage < 3:
            share = parameter._hp_mapping.get_hp_fragment(moment)
            return torch.reshape(share, parameter.shape)
        share = self._engine.optimizer.get_local_fp32_param(parameter, moment)
        return torch.reshape(share[: parameter.ds_numel], parameter.ds_shape)

    @contextmanager
    def _hooks_suspended(self) -> Iterator[None]:
        handles = [self._engine.module_forward_pre_hook, self._engine.module_forward_post_hook]
        if self._stage == 3:
            offload = self._engine.optimizer.parameter_offload
            handles += [offload.fwd_pre_hook, *offload.forward_hooks, *offload.backward_hooks]
        # Replaced in place, so that they keep their order among the hooks of others.
        hooks = [(table := handle.hooks_dict_ref(), handle.id, table[handle.id]) for handle in handles]
        for table, key, _ in hooks:
            table[key] = lambda *_: None
        try:
            yield
        finally:
            for table, key, hook in hooks:
                table[key] = hook

    def _release(self) -> None:
        """Waits for ZeRO-3's prefetches, and drops every whole weight that it holds."""
        if self._stage == 3 and not self.whole:
            self._engine.optimizer.empty_partition_cache()  # the engine's own would collect garbage too

    def keep_gradients(self) -> None:
        """Has each step keep the gradient that the optimizer was given, reduced and clipped, among its state."""

        def keep(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            scale = getattr(optimizer, "grad_scale", None)
            for master in (master for group in optimizer.param_groups for master in group["params"]):
                gradient = master.grad if scale is None else master.grad / scale
                optimizer.state[master][GRADIENT].copy_(gradient)

        for master in self._masters():
            self._optimizer.state[master][GRADIENT] = torch.zeros_like(master)
        if self._stage in (1, 2):
            self._engine.optimizer._relink_hp_params_optimizer_state()
        self._optimizer.register_step_pre_hook(keep)

    def _masters(self) -> list[Tensor]:
        """The float32 tensors that the optimizer updates on this rank."""
        if self._stage == 3:
            return list(self._engine.optimizer.fp32_partitioned_groups_flat)
        return [master for group in self._optimizer.param_groups for master in group["params"]]

    def _create_moments(self) -> None:
        """What AdamW would create at its first step, so that state can be read and written before it."""
        zero = self._engine.optimizer
        for master in self._masters():
            self._optimizer.state[master] = {
                "step": torch.zeros((), dtype=torch.float32, device=master.device),
                **{moment: torch.zeros_like(master) for moment in MOMENTS},
            }
        if self._stage in (1, 2):
            zero._lazy_init_hp_params_optimizer_state()
