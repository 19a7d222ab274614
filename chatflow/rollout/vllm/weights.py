"""vLLM's weights, inside its own process: replacing them in a sync, and taking them off the device for a sleep."""

import itertools
import math
import mmap
import os
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from chatflow.parallel.buckets import checksum
from chatflow.parallel.direct import Answer, DirectReceiver, Offer, attempt, check_libraries
from chatflow.parallel.parts import Parts, Shapes
from chatflow.parallel.shared_buffer import Handle, finish_copies
from chatflow.rollout.vllm.names import SyncNames
from chatflow.rollout.vllm.reads import parts_read

# Waking from sleep at level 2 brings back only a model's buffers, and a sync its parameters. These hold nothing else.
_ONLY_PARAMETERS_AND_BUFFERS = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}


class SenderLost(Exception):
    """The direct path of a weight sync broke off."""


class VllmWeights:
    """The weights of a running vLLM. Its public methods are the commands that begin with `weights.`."""

    def __init__(
        self,
        llm: Any,
        parent: Connection,
        shared_memory: mmap.mmap,
        names: SyncNames,
        device: torch.device,
        *,
        has_tower: bool,
        keeps_tower: bool,
    ) -> None:
        """With `keeps_tower`, a sync brings no weight of the vision tower."""
        self._llm, self._engine, self._parent, self._names, self._device = llm, llm.llm_engine, parent, names, device
        self._has_tower, self._keeps_tower = has_tower, keeps_tower
        (self._model,) = llm.apply_model(lambda model: model)
        self._bucket_bytes = len(shared_memory)
        self._buffers = {"host": torch.frombuffer(shared_memory, dtype=torch.uint8)}  # shared with the parent
        self.are_released = False
        """Whether they must not be sampled from until a sync has replaced them."""
        if self._engine.model_config.quantization is None:
            kept = tuple(f"{name}." for name in self._model._tower_model_names) if keeps_tower else ()
            synced = {name for name, _ in self._model.named_parameters() if not name.startswith(kept)}
            self._model.load_weights = partial(_load_all, self._model, synced, self._model.load_weights)

    def open_buffer(self, handle: Handle, parents_libraries: str) -> Answer:
        def open_it() -> None:
            check_libraries(parents_libraries, self._device)
            self._buffers["device"] = handle.open()

        return attempt(open_it)

    def prepare(self, offer: Offer) -> Answer:
        self._direct = DirectReceiver(self._device, self._find_parts)
        return self._direct.prepare(offer)

    def _find_parts(self, shapes: Shapes) -> Parts:
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

        self.wake()
        self.are_released = True
        try:
            return parts_read(self._reload, shapes, self._engine.model_config.dtype, self._device)
        except Exception:  # or the next reload would go on from this one's unfinished layers, with their zeros
            try:
                finalize_layerwise_reload(self._model, self._engine.model_config)
            except Exception:
                raise SystemExit(traceback.format_exc(limit=-6)) from None
            raise

    def connect(self, member: int, interface: str | None) -> Answer:
        """`interface` is the one on which the worker reaches the sender. vLLM's own groups stay on the loopback."""
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ.update({"GLOO_SOCKET_IFNAME": interface} if interface else {})
        try:
            return self._direct.connect(member)
        finally:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def load(self, direct: bool) -> None:
        """It answers twice: when it is ready for the parent's weights, and at the end."""
        self.wake()
        self._reload(itertools.chain(self._direct_weights() if direct else (), self._parents_weights()))
        self.are_released = False
        if self._device.type == "cpu" and self._engine.model_config.quantization is None:
            _repack(self._model)
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("the prefix cache could not be reset, and holds keys from the old weights")

    def _reload(self, weights: Iterator[tuple[str, Any]]) -> None:
        self._llm.collective_rpc(
            "reload_weights", kwargs={"weights_iterator": self._names.apply(weights, self._device)}
        )
        if self._has_tower:  # a reload drops the features of images, and does not tell the scheduler
            self._engine.reset_encoder_cache()

    def _direct_weights(self) -> Iterator[tuple[str, Any]]:
        try:
            for name, weight in self._direct.incoming():
                self._parent.send(("progress", None))
                yield name, weight.to(self._engine.model_config.dtype)
        except RuntimeError as error:
            raise SenderLost(error) from error

    def _parents_weights(self) -> Iterator[tuple[str, Any]]:
        """The weights that `VllmEngine.load_weights` sends.

        Each bucket is copied out of the shared buffer, because vLLM keeps a tensor until its whole layer has come.
        """
        dtype = self._engine.model_config.dtype
        self._parent.send(("done", None))
        while header := self._parent.recv():
            entries, size = header
            bucket = torch.empty(size, dtype=torch.uint8, device=self._device if "device" in self._buffers else "cpu")
            for chunk in bucket.split(self._bucket_bytes):
                self._take_over(chunk)
            for name, shape, offset in entries:
                yield name, bucket[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def _take_over(self, chunk: Any) -> None:
        """Fills `chunk` from the buffer that the parent names, again if it differs from the parent's checksum."""
        is_intact = False
        while not is_intact:
            place, expected = self._parent.recv()
            finish_copies(chunk.copy_(self._buffers[place][: len(chunk)]))
            if not (is_intact := expected is None or checksum(chunk) == expected):
                del self._buffers[place]
            self._parent.send(("done", is_intact))  # the parent fills it again while vLLM loads these

    def release(self) -> None:
        """Says that a sync comes before any more sampling, so that `sleep` may drop the weights."""
        is_known = type(self._model).__name__ in _ONLY_PARAMETERS_AND_BUFFERS
        self.are_released |= is_known and self._engine.model_config.quantization is None

    def sleep(self) -> None:
        if not self._engine.is_sleeping():
            self._llm.sleep(level=2 if self.are_released and not self._keeps_tower else 1)

    def wake(self) -> None:
        if self._engine.is_sleeping():
            self._llm.wake_up()


def _load_all(model: Any, names: set[str], load: Callable[..., set[str] | None], weights: Any) -> set[str] | None:
    """vLLM only warns of a weight that an update left out, as it does where it misreads a name."""
    loaded = load(weights)
    missed = {name for name, weight in model.named_parameters() if name in names and _is_lost(model, name, weight)}
    if loaded is not None:  # vLLM 0.30 reports the experts' weights without the module that holds them
        missed |= {name for name in names - loaded if name.replace(".routed_experts.", ".") not in loaded}
    if missed:
        raise RuntimeError(f"the update did not reach {min(missed)}; sample this architecture with engine: builtin")
    return loaded


def _is_lost(model: Any, name: str, weight: Any) -> bool:
    """Whether a reload has nothing for a weight. In one, a weight has no memory until its whole layer has come.

    What a model's loader copies into it meanwhile, and does not hand to its `weight_loader`, is dropped in silence.
    """
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    layer, _, own_name = name.rpartition(".")
    waiting = get_layerwise_info(model.get_submodule(layer)).loaded_weights
    return bool(weight.is_meta) and all(each != own_name for each, _ in waiting)


def _repack(model: Any) -> None:
    """CPU kernels read packed weights, and a reload packs neither a tied head's nor experts' again."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for layer in model.modules():
        if isinstance(layer, ParallelLMHead):
            layer.quant_method.process_weights_after_loading(layer)
        elif hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
