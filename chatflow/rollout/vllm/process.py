"""The program that holds vLLM. Its Python may be another environment's, which lacks chatflow and what that needs.

So it imports only the modules of the direct path of a weight sync, from the folder that it lies in.

It is given two file descriptors: a socket, on which it answers each `(command, arguments)` with
`("done", result)` or an error, and the shared bucket that weights arrive in. Before its answer it may send
`("progress", None)`.
"""

import importlib
import itertools
import math
import mmap
import os
import select
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chatflow.parallel.direct import Answer, Offer
    from chatflow.parallel.parts import Parts, Shapes
    from chatflow.parallel.shared_buffer import Handle
    from chatflow.rollout.vllm.images import RawPlaces, RawTensor
    from chatflow.rollout.vllm.names import SyncNames
    from chatflow.rollout.vllm.requests import Output, RawChoice

# Waking from sleep at level 2 brings back only a model's buffers, and a sync its parameters. These hold nothing else.
_ONLY_PARAMETERS_AND_BUFFERS = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}


class SenderLost(Exception):
    """The direct path of a weight sync broke off."""


class Server:
    """The owner of vLLM's `LLM` in this process. It carries out the commands that `VllmEngine` sends."""

    def __init__(self, parent: Connection, shared_memory: mmap.mmap) -> None:
        self._parent, self._shared_memory = parent, shared_memory
        self._temperature = 1.0
        self._is_released = False  # whether the weights are not to be sampled from until a sync has replaced them
        self._images: dict[str, Any] = {}  # by their digests

    def start(self, arguments: dict[str, Any], names: "SyncNames", masked: tuple[int, ...], keeps_tower: bool) -> int:
        """Returns how many images a request may have.

        The ids that are `masked` are never sampled. With `keeps_tower`, a sync brings no weight of the vision tower.
        """
        import vllm
        from vllm.model_executor.layers.logits_processor import LogitsProcessor
        from vllm.platforms import current_platform

        if current_platform.device_type != (device := arguments.pop("device")):
            raise ValueError(f"this build of vLLM cannot run on the model's device, which is {device}")
        import torch  # after vLLM, so that a Python with neither is said to lack vLLM

        self._names, self._on_cpu = names, device == "cpu"
        self._masked, self._keeps_tower = masked, keeps_tower
        self._has_tower = arguments.get("language_model_only") is False
        self._device = torch.device("cpu") if self._on_cpu else torch.device("cuda", 0)
        self._buffers = {"host": torch.frombuffer(self._shared_memory, dtype=torch.uint8)}  # shared with the parent
        if self._on_cpu and arguments["tensor_parallel_size"] > 1:
            from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

            # It names its shared memory after this address, and "env://" would be every replica's.
            place = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}", int(os.environ["RANK"]), 0
            ExecutorWithExternalLauncher._distributed_args = lambda _: place
        self._returns_routing = arguments.get("enable_return_routed_experts", False)
        if self._returns_routing and arguments["tensor_parallel_size"] > 1:
            _record_routing_on_every_rank()
        self._llm = vllm.LLM(**arguments)
        self._engine = self._llm.llm_engine
        (self._model,) = self._llm.apply_model(lambda model: model)
        # vLLM reports log-probs either before the temperature, or after top-k and top-p as well. With
        # the temperature already in the logits, the first kind is the trainer's.
        heads = [module for module in self._model.modules() if isinstance(module, LogitsProcessor)]
        if not heads:
            raise ValueError("vLLM computes this architecture's logits where no temperature can be applied")
        for head in heads:
            head.register_forward_hook(self._scale)
        if self._engine.model_config.quantization is None:
            kept = tuple(f"{name}." for name in self._model._tower_model_names) if keeps_tower else ()
            synced = {name for name, _ in self._model.named_parameters() if not name.startswith(kept)}
            self._model.load_weights = partial(_load_all, self._model, synced, self._model.load_weights)
        return self._engine.renderer.get_mm_processor().info.allowed_mm_limits["image"] if self._has_tower else 0

    def _scale(self, _module: Any, _inputs: Any, logits: Any) -> Any:
        if logits is None:
            return None
        scaled = logits.float() / self._temperature
        for token in self._masked:
            scaled[..., token] = -math.inf
        return scaled

    def add_image(self, digest: str, inputs: dict[str, "RawTensor"]) -> None:
        """Keeps the tower's inputs for one image, which requests then name by its digest."""
        import torch
        from vllm.multimodal.inputs import MultiModalKwargsItems

        tensors = {
            name: torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).view(shape)
            for name, (data, dtype, shape) in inputs.items()
        }
        fields = self._engine.renderer.get_mm_processor()._get_mm_fields_config(tensors, {})
        (self._images[digest],) = MultiModalKwargsItems.from_hf_inputs(tensors, fields)["image"]

    def forget_images(self, digests: list[str]) -> None:
        for digest in digests:
            del self._images[digest]

    def _prompt(self, tokens: list[int], images: list["RawPlaces"]) -> dict[str, Any]:
        """With images it is what vLLM's processor would give, so the context is exactly `tokens`.

        The digests tell vLLM's prefix cache and its cache of features which images are equal.
        """
        if not images:
            return {"prompt_token_ids": tokens}
        import torch
        from vllm.inputs import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        digests = [digest for digest, _, _ in images]
        items = MultiModalKwargsItems({"image": [self._images[digest] for digest in digests]})
        places = [PlaceholderRange(at, len(own), None if all(own) else torch.tensor(own)) for _, at, own in images]
        prompt: dict[str, Any] = mm_input(tokens, items, {"image": digests}, {"image": places})
        return prompt

    def step(self, aborted: list[str], requests: list[dict[str, Any]]) -> list["Output"]:
        """Aborts and adds requests, and then steps vLLM until it has output.

        Returns what is new of each request that has any.
        """
        if self._is_released:
            raise RuntimeError("it gave up its weights for a sync that did not come; run the command again")
        self.wake()
        self._engine.abort_request(aborted)
        if requests:
            self._add(requests)
        while not (results := self._engine.step()):
            if not self._engine.has_unfinished_requests():
                raise RuntimeError("it has dropped requests without ending them")
            self._parent.send(("progress", None))
        outputs = []
        for result in results:
            (new,) = result.outputs
            logprobs = [scores[token].logprob for token, scores in zip(new.token_ids, new.logprobs, strict=True)]
            outputs.append((result.request_id, list(new.token_ids), logprobs, result.finished, self._routing(result)))
        return outputs

    def _routing(self, result: Any) -> "RawChoice | None":
        """The choice of experts at the positions that have been run since the request's last result.

        vLLM hands it out only as a request ends, and a stop string or a weight sync aborts one before that.
        """
        if not self._returns_routing:
            return None
        if result.finished:
            chunks = [] if (rest := result.outputs[0].routed_experts) is None else [rest]
        else:
            processor = self._engine.output_processor
            state = processor.request_states[processor.external_req_ids[result.request_id][0]]
            chunks, state.routed_experts_chunks = state.routed_experts_chunks, []
        return (
            (b"".join(each.tobytes() for each in chunks), chunks[0].dtype.name, chunks[0].shape[1:]) if chunks else None
        )

    def _add(self, requests: list[dict[str, Any]]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        class Settings(SamplingParams):  # type: ignore[misc]
            def clone(self) -> "Settings":
                return self  # a copy would be checked again, and vLLM allows no temperature above 2

        self._temperature = requests[0]["logprob_temperature"]  # the run's
        for request in requests:
            settings = Settings(
                temperature=float(request["temperature"] > 0),
                top_k=request["top_k"] or 0,
                top_p=request["top_p"],
                seed=request["seed"],
                max_tokens=request["max_tokens"],
                stop_token_ids=list(request["stop_ids"]),
                ignore_eos=True,
                logprobs=0,  # the sampled token's alone
                detokenize=False,
                output_kind=RequestOutputKind.DELTA if request["streamed"] else RequestOutputKind.FINAL_ONLY,
            )
            if self._returns_routing:
                settings.routed_experts_prompt_start = request["routed"]
            settings.temperature = request["temperature"] / self._temperature
            prompt = self._prompt(request["tokens"], request["images"])
            self._engine.add_request(request["id"], prompt, settings, priority=request["priority"])

    def drain(self, aborted: list[str]) -> None:
        """Aborts the last requests, and waits for the step that vLLM runs ahead, which still uses weights and cache."""
        self._engine.abort_request(aborted)
        core = self._engine.engine_core.engine_core
        while core.batch_queue:
            self._engine.step()

    def open_buffer(self, handle: "Handle", parents_libraries: str) -> "Answer":
        from chatflow.parallel.direct import attempt, check_libraries

        def open_it() -> None:
            check_libraries(parents_libraries, self._device)
            self._buffers["device"] = handle.open()

        return attempt(open_it)

    def prepare(self, offer: "Offer") -> "Answer":
        from chatflow.parallel.direct import DirectReceiver

        self._direct = DirectReceiver(self._device, self._find_parts)
        return self._direct.prepare(offer)

    def _find_parts(self, shapes: "Shapes") -> "Parts":
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload

        from chatflow.rollout.vllm.reads import parts_read

        self.wake()
        self._is_released = True
        try:
            return parts_read(self._reload, shapes, self._engine.model_config.dtype, self._device)
        except Exception:  # or the next reload would go on from this one's unfinished layers, with their zeros
            try:
                finalize_layerwise_reload(self._model, self._engine.model_config)
            except Exception:
                raise SystemExit(traceback.format_exc(limit=-6)) from None
            raise

    def connect(self, member: int, interface: str | None) -> "Answer":
        """`interface` is the one on which the worker reaches the sender. vLLM's own groups stay on the loopback."""
        del os.environ["GLOO_SOCKET_IFNAME"]
        os.environ.update({"GLOO_SOCKET_IFNAME": interface} if interface else {})
        try:
            return self._direct.connect(member)
        finally:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def load_weights(self, direct: bool) -> None:
        """It answers twice: when it is ready for the parent's weights, and at the end."""
        self.wake()
        self._reload(itertools.chain(self._direct_weights() if direct else (), self._weights()))
        self._is_released = False
        if self._on_cpu and self._engine.model_config.quantization is None:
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

    def _weights(self) -> Iterator[tuple[str, Any]]:
        """The weights that `VllmEngine.load_weights` sends.

        Each bucket is copied out of the shared buffer, because vLLM keeps a tensor until its whole layer has come.
        """
        import torch

        dtype = self._engine.model_config.dtype
        self._parent.send(("done", None))
        while header := self._parent.recv():
            entries, size = header
            bucket = torch.empty(size, dtype=torch.uint8, device=self._device if "device" in self._buffers else "cpu")
            for chunk in bucket.split(len(self._shared_memory)):
                self._take_over(chunk)
            for name, shape, offset in entries:
                yield name, bucket[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def _take_over(self, chunk: Any) -> None:
        """Fills `chunk` from the buffer that the parent names, again if it differs from the parent's checksum."""
        from chatflow.parallel.buckets import checksum
        from chatflow.parallel.shared_buffer import finish_copies

        is_intact = False
        while not is_intact:
            place, expected = self._parent.recv()
            finish_copies(chunk.copy_(self._buffers[place][: len(chunk)]))
            if not (is_intact := expected is None or checksum(chunk) == expected):
                del self._buffers[place]
            self._parent.send(("done", is_intact))  # the parent fills it again while vLLM loads these

    def release_weights(self) -> None:
        is_known = type(self._model).__name__ in _ONLY_PARAMETERS_AND_BUFFERS
        self._is_released |= is_known and self._engine.model_config.quantization is None

    def sleep(self) -> None:
        if not self._engine.is_sleeping():
            self._llm.sleep(level=2 if self._is_released and not self._keeps_tower else 1)

    def wake(self) -> None:
        if self._engine.is_sleeping():
            self._llm.wake_up()


def _record_routing_on_every_rank() -> None:
    """vLLM 0.32 records it on a tensor group's first rank alone, and here the other ranks' schedulers need it too."""
    with suppress(ModuleNotFoundError):  # vLLM 0.30 records it on every rank
        worker: Any = importlib.import_module("vllm.distributed.aux_output_connector.worker")
        worker.get_tp_group = lambda: SimpleNamespace(is_first_rank=True)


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


def _die_with_parent(descriptor: int) -> None:
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    hang_up.poll()
    time.sleep(2)  # an idle main thread ends first, and so removes vLLM's shared memory
    os._exit(1)


def main(socket: int, shared_memory: int) -> None:
    os.set_inheritable(socket, False)  # or a process of vLLM's could hide this one's death
    threading.Thread(target=_die_with_parent, args=(socket,), daemon=True).start()
    sys.modules["chatflow"] = package = ModuleType("chatflow")  # without its `__init__`
    package.__path__ = [str(Path(__file__).parents[2])]
    parent = Connection(socket)
    server = Server(parent, mmap.mmap(shared_memory, 0))
    while True:
        try:
            command, arguments = parent.recv()
        except (EOFError, ConnectionError):
            return
        try:
            parent.send(("done", getattr(server, command)(*arguments)))
        except SenderLost as error:
            parent.send(("peer", str(error)))
            return
        except Exception as error:  # what state vLLM is in is unknown, so it serves no more
            unfit = command == "start" and isinstance(error, ImportError | TypeError | ValueError)
            parent.send(("refused", str(error)) if unfit else ("failed", traceback.format_exc(limit=-6)))
            return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
