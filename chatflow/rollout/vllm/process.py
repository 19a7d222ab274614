"""The program that holds vLLM. Its Python may be another environment's, which lacks chatflow and what that needs.

So of chatflow it imports only `weights.py` and the modules of the direct path of a weight sync, which need only torch.

It is given two file descriptors: a socket, on which it answers each `(command, arguments)` with
`("done", result)` or an error, and the shared bucket that weights arrive in. Before its answer it may send
`("progress", None)`.
"""

import importlib
import math
import mmap
import os
import select
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from operator import attrgetter
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chatflow.rollout.vllm.images import RawPlaces, RawTensor
    from chatflow.rollout.vllm.names import SyncNames
    from chatflow.rollout.vllm.requests import Output, RawChoice


class Server:
    """The owner of vLLM's `LLM` in this process. It carries out the commands that `VllmEngine` sends.

    A command is the name of a method, such as `step` or `weights.load`.
    """

    def __init__(self, parent: Connection, shared_memory: mmap.mmap) -> None:
        self._parent, self._shared_memory = parent, shared_memory
        self._temperature = 1.0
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

        from chatflow.rollout.vllm.weights import VllmWeights

        self._masked, has_tower = masked, arguments.get("language_model_only") is False
        if device == "cpu" and arguments["tensor_parallel_size"] > 1:
            from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

            # It names its shared memory after this address, and "env://" would be every replica's.
            place = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}", int(os.environ["RANK"]), 0
            ExecutorWithExternalLauncher._distributed_args = lambda _: place
        self._returns_routing = arguments.get("enable_return_routed_experts", False)
        if self._returns_routing and arguments["tensor_parallel_size"] > 1:
            _record_routing_on_every_rank()
        llm = vllm.LLM(**arguments)
        self._engine = llm.llm_engine
        (model,) = llm.apply_model(lambda model: model)
        # vLLM reports log-probs either before the temperature, or after top-k and top-p as well. With
        # the temperature already in the logits, the first kind is the trainer's.
        heads = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
        if not heads:
            raise ValueError("vLLM computes this architecture's logits where no temperature can be applied")
        for head in heads:
            head.register_forward_hook(self._scale)
        own_device = torch.device("cpu") if device == "cpu" else torch.device("cuda", 0)
        self.weights = VllmWeights(
            llm, self._parent, self._shared_memory, names, own_device, has_tower=has_tower, keeps_tower=keeps_tower
        )
        return self._engine.renderer.get_mm_processor().info.allowed_mm_limits["image"] if has_tower else 0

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
        if self.weights.are_released:
            raise RuntimeError("it gave up its weights for a sync that did not come; run the command again")
        self.weights.wake()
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


def _record_routing_on_every_rank() -> None:
    """vLLM 0.32 records it on a tensor group's first rank alone, and here the other ranks' schedulers need it too."""
    with suppress(ModuleNotFoundError):  # vLLM 0.30 records it on every rank
        worker: Any = importlib.import_module("vllm.distributed.aux_output_connector.worker")
        worker.get_tp_group = lambda: SimpleNamespace(is_first_rank=True)


def _failure(command: str, error: Exception) -> tuple[str, str]:
    """The answer to a command that has raised `error`."""
    if command == "start":
        if isinstance(error, ImportError | TypeError | ValueError):
            return "refused", str(error)
    else:
        from chatflow.rollout.vllm.weights import SenderLost  # which `start` has imported

        if isinstance(error, SenderLost):
            return "peer", str(error)
    return "failed", traceback.format_exc(limit=-6)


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
            parent.send(("done", attrgetter(command)(server)(*arguments)))
        except Exception as error:  # what state vLLM is in is unknown, so it serves no more
            parent.send(_failure(command, error))
            return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
