"""A Hugging Face network on one rank: loading it, running it without gradients, and moving its weights."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from chatflow.config.schema import Config
from chatflow.models.export_format import ExportFormat
from chatflow.models.memory import until_it_fits
from chatflow.models.rows import TokenRow, micro_batches, pass_tokens, unbranched
from chatflow.models.vision.families import NoVision, VisionSettings
from chatflow.parallel.mesh import Mesh
from chatflow.parallel.parts import Parts, Shapes
from chatflow.records.errors import Refused
from chatflow.records.shortage import OWN_STATE, SHORTER_ROWS, Shortage
from chatflow.roles.protocols import NamedWeights
from chatflow.storage.adapter_folder import AdapterFolder, find_adapter
from chatflow.storage.hub import model_folder
from chatflow.training.accumulate import forward_only
from chatflow.training.backend import Backend, TrainBackend
from chatflow.training.backends import start_train_backend
from chatflow.training.frozen import FrozenBackend
from chatflow.training.stored import StoredBackend
from chatflow.training.weights import TOWER_TRAINED

if TYPE_CHECKING:
    from chatflow.models.pretrained import Pretrained

DUMMY_ROWS = [TokenRow(np.zeros(2, dtype=np.int64), np.array([False, True]), uncounted=2)]
"""What a rank without rows computes, to stay in step with the others."""
WRAPPER = "model."
"""What `Pretrained` puts before the names of the transformers model's weights."""
_MERGED = "adapter_merged"  # marks the state of a model whose path holds an adapter


class NetworkLoader(Protocol):
    """Reads a network from a model folder, as `LanguageModel.load` does."""

    def __call__(
        self,
        path: str,
        *,
        device: torch.device,
        dtype: torch.dtype,
        activation_checkpointing: bool,
        lazily: bool,
        compute_dtype: torch.dtype,
        merge_adapter: bool,
        vision: VisionSettings | None,
    ) -> "Pretrained": ...


class LoadedModel:
    """One rank's share of a network, with the backend that runs it, and trains it if it has an optimizer.

    Every method is a collective, and gives the same result in every layout.
    """

    splits_episodes = True
    """Whether an episode's branches may be trained in several passes."""

    def __init__(
        self,
        network: "Pretrained",
        backend: Backend,
        train_backend: TrainBackend | None,
        mesh: Mesh,
        dtype: torch.dtype,
        micro_batch_tokens: int,
        start: AdapterFolder | None = None,
        export_format: ExportFormat | None = None,
    ) -> None:
        self.network, self.backend, self.mesh, self.dtype = network, backend, mesh, dtype
        self.train_backend = train_backend
        """The same object as `backend`, or None for a frozen model."""
        self.micro_batch_tokens = micro_batch_tokens
        self._start = start  # the adapter that was merged into the network as it loaded
        self._export_format = export_format

    @classmethod
    def load(
        cls,
        read: NetworkLoader,
        run: Config,
        name: str,
        mesh: Mesh,
        merge_adapter: bool = True,
        export_format: ExportFormat | None = None,
    ) -> Self:
        """Reads the network of the model `name`, adds its adapters, and shards it over `mesh`.

        With an `export_format` the weights stay in their files, and the model can only be restored and exported.
        """
        config, key = run.models[name], f"models.{name}"
        dtype: torch.dtype = getattr(torch, config.compute_dtype(mesh.device.type == "cuda"))
        load = partial(
            read,
            model_folder(config),
            device=mesh.device,
            dtype=torch.float32 if config.optimizer and not config.lora else dtype,
            activation_checkpointing=config.activation_checkpointing,
            lazily=True,
            compute_dtype=dtype,
            merge_adapter=merge_adapter,
        )
        try:
            network = load(vision=vision_settings(run, name))
        except NoVision as error:
            if not run.vision_use.is_optional:
                raise
            logging.getLogger("chatflow").warning("%s runs on text, and an image would end the run: %s", key, error)
            network = load(vision=None)
        start = None if hasattr(network.model, "peft_config") else find_adapter(model_folder(config))
        if mesh.pp_size * mesh.cp_size > 1 and not network.packed:
            raise Refused(
                f"{key}.parallel: pp and cp need packed rows, and this model failed its probe on {mesh.device} for "
                "the reason logged above; set both to 1"
            )
        if mesh.ep_size > 1 and not network.one_pass:
            raise Refused(
                f"{key}.parallel.ep: this model runs once for each row, and all ranks must run it equally "
                "often; set ep to 1"
            )
        if config.lora and config.optimizer:  # a frozen copy of the model is sent merged weights
            from chatflow.models.lora import add_adapters  # seconds, which the driver need not spend

            add_adapters(network.model, config.lora, run.seed, key)
        if export_format:
            stored = StoredBackend(network, mesh, dtype)
            return cls(network, stored, None, mesh, dtype, config.micro_batch_tokens, start, export_format)
        trained = start_train_backend(network, run, name, mesh, dtype) if config.optimizer else None
        backend = trained or FrozenBackend(network, mesh, dtype)
        return cls(network, backend, trained, mesh, dtype, config.micro_batch_tokens, start)

    @property
    def began_with_adapter(self) -> bool:
        return self._start is not None

    def micro_batches(self, rows: Sequence[TokenRow], together: Sequence[int] | None = None) -> list[list[int]]:
        """The positions of `rows` in each forward pass. Neighbours with equal `together` keys are not parted."""
        packed, (plain, owners) = self.network.packed, _with_owners(rows)
        keys = [together[at] for at in owners] if together else owners
        reads = self.network.reads(plain) if packed else None
        batches = micro_batches(plain, self.micro_batch_tokens, keys, packed=packed, reads=reads)
        return [list(dict.fromkeys(owners[at] for at in batch)) for batch in batches]

    def at_fault(
        self,
        rows: Sequence[TokenRow],
        together: Sequence[int] | None,
        batches: Sequence[Sequence[int]],
        under_way: Sequence[int],
    ) -> Shortage:
        """The work to blame if memory runs out. `batches` divide `rows`, and `under_way` indexes the running ones.

        A pipeline runs several at once. Of those, it is the largest that a lower budget would divide, if there is one.
        """
        found = []
        for batch in (batches[index] for index in under_way):
            own, owners = _with_owners([rows[at] for at in batch])
            keys = [together[batch[at]] if together else at for at in owners]
            packed = self.network.packed
            tokens = pass_tokens(own, keys, packed=packed, reads=self.network.reads(own) if packed else None)
            if len(set(keys)) > 1:
                found.append(Shortage("micro_batch_tokens", f"a micro-batch of {tokens} tokens", tokens))
            elif len(batch) > 1:
                what = f"a group of {len(batch)} rows and {tokens} tokens, which its loss keeps whole,"
                ways = SHORTER_ROWS, "sample fewer rows for a prompt"
                found.append(Shortage(None, what, tokens, ways_out=ways))
            elif len(own) > 1:
                found.append(Shortage("micro_batch_tokens", f"an episode of {tokens} tokens", tokens))
            else:
                found.append(
                    Shortage(None, f"one row of {len(own[0].tokens)} tokens", tokens, ways_out=(SHORTER_ROWS,))
                )
        return max(found, key=lambda each: (each.key is not None, each.tokens), default=OWN_STATE)

    def infer(
        self, rows: Sequence[TokenRow], lengths: Sequence[int], values: Callable[[Tensor], Tensor], *options: Any
    ) -> list[Tensor]:
        """Each row's values, in the order of `rows`, on the CPU of every rank of the replica. There are no gradients.

        `values` turns the network's output for a micro-batch into one dimension, where each row has its `lengths`.
        """
        if any(row.branches for row in rows):  # without gradients, an episode's branches need not share a pass
            parts = [part for row, size in zip(rows, lengths, strict=True) for part in _branch_lengths(row, size)]
            return list(torch.cat(self.infer(unbranched(rows), parts, values, *options)).split(list(lengths)))

        def passes() -> tuple[list[list[int]], list[Any]]:
            batches = self.micro_batches(rows)
            arguments = [([rows[at] for at in batch], *options) for batch in batches]
            at_fault = partial(self.at_fault, rows, None, batches)
            return batches, forward_only(self.backend, arguments, (DUMMY_ROWS, *options), at_fault)

        batches, outputs = until_it_fits(passes, self.backend.can_repeat_inference)
        order = [at for batch in batches for at in batch]
        computed = self._joined([values(output) for output in outputs]).split([lengths[at] for at in order])
        return [computed[index] for index in np.argsort(order)]

    def _joined(self, outputs: Sequence[Tensor]) -> Tensor:
        """The last stage's one-dimensional outputs end to end, on the CPU of every rank of the replica."""
        joined = torch.cat([torch.zeros(0), *(output.float().cpu() for output in outputs)])
        if self.mesh.pp_size == 1:
            return joined
        replica = self.mesh.replica_cpu
        return replica.broadcast(joined.resize_(int(replica.broadcast(torch.tensor(len(joined))))))

    def offload(self) -> None:
        self.backend.offload()
        if vision := getattr(self.network, "vision", None):  # verify's stand-in for a network has none
            vision.tower.offload()

    def gathered(self) -> AbstractContextManager[None]:
        """Inside, each replica may call `network` itself, as a sampling engine does."""
        return self.backend.gathered()

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole weights on the device, in the compute dtype, by transformers' names, with adapters merged."""
        from chatflow.models.lora import merged

        pairs = ((name.removeprefix(WRAPPER), weight) for name, weight in self.backend.computing())
        return ((name, weight.to(self.dtype)) for name, weight in merged(self.network.model, pairs))

    def parts_held(self, shapes: Shapes) -> Parts:
        """All that `load_weights` reads of weights of these shapes, on this rank. It is no collective."""
        sharding, parts = self.backend.sharding, {}
        for name, shape in shapes.items():
            weight = sharding.by_name.get(WRAPPER + name)  # `load_weights` refuses one that does not fit
            if weight and weight.shape == shape and (regions := sharding.regions(weight)) is not None:
                parts[name, shape] = regions
        return parts

    def load_weights(self, weights: NamedWeights, mix: float = 1.0) -> None:
        self.backend.load_weights(((WRAPPER + name, weight) for name, weight in weights), mix)

    def state(self) -> Iterator[tuple[str, Any]]:
        """The backend's state, for a checkpoint."""
        if self._start:
            yield _MERGED, True
        if getattr(self.network, "holds_tower", False):
            yield TOWER_TRAINED, True
        yield from self.backend.state()

    def needs_attached_adapter(self, state: Mapping[str, Any]) -> bool:
        """Whether `state` fits only a model that was loaded without `merge_adapter`.

        Earlier releases let transformers attach an adapter that lay beside the weights, and trained that adapter.
        """
        if not self._start or _MERGED in state:
            return False
        return any(".lora_" in key or ".modules_to_save." in key for key in state)

    def export(self, folder: Path | None) -> None:
        """Writes a folder that transformers loads. Only rank 0 has one."""
        if folder:
            self.network.export(folder, self.backend.weights(), self._start, self._export_format)
        else:
            for _ in self.backend.weights():  # gathering a weight takes every rank
                pass


def vision_settings(run: Config, name: str) -> VisionSettings | None:
    """How the model `name` runs with vision, if it can read images. All its replicas, and `verify`, ask this."""
    trained = run.models[name].train_vision or name in run.vision_use.changing_towers
    return (
        VisionSettings(run.data.image_processor_kwargs, trained) if trained or run.vision_use.includes(name) else None
    )


def _with_owners(rows: Sequence[TokenRow]) -> tuple[list[TokenRow], list[int]]:
    """The `unbranched` rows, and the position in `rows` of each."""
    return unbranched(rows), [at for at, row in enumerate(rows) for _ in row.branches or [row]]


def _branch_lengths(row: TokenRow, length: int) -> list[int]:
    """How many of a row's `length` values belong to each branch. Every scored token has the same number of them."""
    scored = [int(branch.mask.sum()) for branch in row.branches]
    return [length * count // sum(scored) for count in scored] or [length]
