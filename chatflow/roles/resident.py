"""A role that holds a Hugging Face network: it loads, streams, saves, exports and offloads the weights."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from chatflow.config.timeouts import collective_seconds
from chatflow.flow.role import RankContext, Role
from chatflow.models.info import read_model_info
from chatflow.models.lazy import materialize_as_planned
from chatflow.parallel.sharding import Sharding
from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import Tokenizer
from chatflow.training.deepspeed.backend import Engine
from chatflow.training.deepspeed.shards import FrozenShards
from chatflow.training.deepspeed.startup import effective_stage
from chatflow.training.weights import Weights

_WRAPPER = "model."  # what `Pretrained` puts before the names of the transformers model's weights


class Resident(Role):
    """Every method is a collective, and gives the same in every layout, trained or frozen."""

    _scores_whole_texts: ClassVar[bool] = False
    _carried: ClassVar[tuple[str, ...]] = ("_version",)
    _module: Any
    _engine: Engine | None
    _held: Weights

    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        self._given_network = context.network

    def setup(self) -> None:
        config, mesh, key = self.config, self.mesh, f"models.{self.name}"
        assert config.path
        on_gpu = config.dtype == "auto" and mesh.device.type == "cuda"
        self._dtype = torch.bfloat16 if on_gpu or config.dtype == "bfloat16" else torch.float32
        self._tokenizer = Tokenizer.load(config.path)
        self._context = read_model_info(config.path, f"{key}.path").context
        self._version = 0  # steps in which it was trained
        self._trained_in = 0
        self._skipped_in_a_row = 0
        if self._given_network is None:
            self._load_network()
        else:
            self._module = self._engine = self._held = self._given_network

    def _load_network(self) -> None:
        config, mesh, key, dtype = self.config, self.mesh, f"models.{self.name}", self._dtype
        assert config.path
        zero = effective_stage(config.parallel.zero, mesh, dtype, config.deepspeed) if config.optimizer else 0
        self._module = self._load(
            config.path,
            device=mesh.device,
            dtype=torch.float32 if config.optimizer and not config.lora else dtype,
            activation_checkpointing=config.activation_checkpointing,
            lazily=True,
            compute_dtype=dtype,
        )
        if mesh.replica.size > 1 and not self._module.packed:
            raise Refused(
                f"{key}.parallel: tp and pp need packed rows, and this model failed its probe on {mesh.device} for "
                "the reason logged above; set both to 1"
            )
        if zero == 3 and not self._module.one_pass:
            raise Refused(
                f"{key}.parallel.zero: this model runs once for each row, and under stage 3 all ranks must "
                "run it equally often; use stage 2"
            )
        if config.lora and config.optimizer:  # a frozen copy of the model is sent merged weights
            from chatflow.models.lora import add_adapters

            add_adapters(self._module.model, config.lora, self.run_config.seed, key)
        self._engine = None
        if config.optimizer:
            self._engine = Engine(
                self._module,
                config.optimizer,
                zero=config.parallel.zero,
                mesh=mesh,
                dtype=dtype,
                timeout_seconds=collective_seconds(self.run_config),
                settings=config.deepspeed,
            )
        self._held = self._engine or self._hold_frozen()

    def _load(self, path: str, **options: Any) -> Any:
        raise NotImplementedError

    def _hold_frozen(self) -> Weights:
        split = Sharding(self._module, self.mesh)
        materialize_as_planned(
            self._module.parameters(), self.mesh.device, self._dtype, copy=self.mesh.replica.size > 1
        )
        return Weights(split, FrozenShards(self._module, self.mesh), self._dtype)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole weights on the device, in the compute dtype, by transformers' names, with adapters merged."""
        pairs = ((name.removeprefix(_WRAPPER), weight) for name, weight in self._held.computing())
        if not self.config.lora:
            return pairs
        from chatflow.models.lora import merged

        return ((name, weight.to(self._dtype)) for name, weight in merged(self._module.model, pairs))

    def _load_weights(self, pairs: Iterable[tuple[str, Tensor]], mix: float = 1.0) -> None:
        """Every rank takes all of a stream like `_weights`, and keeps `(1 - mix) * own + mix * new`."""
        self._held.load_weights(((_WRAPPER + name, weight) for name, weight in pairs), mix)

    def _offload(self) -> None:
        self._held.offload()

    def _onload(self) -> None:
        self._held.onload()

    def state_dict(self) -> Iterator[tuple[str, Any]]:
        yield "version", self._version
        yield "skipped_in_a_row", self._skipped_in_a_row
        yield from self._held.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._held.load_state(state)
        self._version, self._skipped_in_a_row = state["version"], state["skipped_in_a_row"]
        self._trained_in = 0

    def export(self, folder: Path | None) -> None:
        if folder:
            self._module.export(folder, self._held.weights())
            self._tokenizer.save(folder, append_end=self._scores_whole_texts)
        else:
            for _ in self._held.weights():  # gathering a weight takes every rank
                pass
