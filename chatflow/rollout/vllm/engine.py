"""vLLM as a sampling engine: one rank of it, in a child process that ends with this one."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from chatflow.config.schema import Config, ModelConfig
from chatflow.config.timeouts import collective_seconds
from chatflow.data.image_processor import ImageProcessor
from chatflow.flow.call import show_progress
from chatflow.models.info import read_config
from chatflow.models.merging import plain_folder
from chatflow.models.vision.families import VISION_FAMILIES, VisionSettings, masked_ids, why_no_images
from chatflow.parallel.buckets import BUCKET_BYTES, checksum, fill_buckets
from chatflow.parallel.direct import Answer, Offer, Receiver, allows_direct, attempt, libraries, warn_of_fallback
from chatflow.parallel.shared_buffer import Handle, finish_copies, share
from chatflow.records.shortage import OWN_STATE, Shortage
from chatflow.rollout.engine import EngineSetup, EngineUse, GoOn, Rollout, SamplingEngine
from chatflow.rollout.vllm.arguments import (
    cache_shortage,
    cache_tokens,
    check_engine_args,
    sizes_own_cache,
    vllm_arguments,
    with_tower,
)
from chatflow.rollout.vllm.checks import causal_attention_refusal, check_image_count, check_use
from chatflow.rollout.vllm.child import ChildProcess, Peer
from chatflow.rollout.vllm.images import SentImages
from chatflow.rollout.vllm.requests import LiveRequests
from chatflow.rollout.vllm.stored_layout import read_sync_names


class VllmEngine(SamplingEngine):
    """The `SamplingEngine` for one rank of vLLM.

    All ranks of a tensor group make the same calls. After an error the engine is closed.
    """

    def __init__(
        self,
        arguments: Mapping[str, Any],
        *,
        key: str,
        peer: Peer,
        env: Mapping[str, str],
        on_progress: Callable[[], None],
        bucket_bytes: int = BUCKET_BYTES,
        at_fault: Shortage = OWN_STATE,
        vision: VisionSettings | None = None,
    ) -> None:
        """`arguments` are those of vLLM's `LLM`, and `device`. `key` is the config's, for errors.

        `at_fault` is blamed if vLLM runs out of memory. With `vision` the model must be one that can read images.
        """
        self._key, self._peer = key, peer
        self.name, self.context = arguments["model"], arguments["max_model_len"]
        has_tower = vision is not None and not arguments.get("language_model_only")
        syncs_tower = has_tower and vision is not None and vision.trained
        names = read_sync_names(self.name, syncs_tower)
        self._requests = LiveRequests()
        self._expects_direct = False  # whether the next weights begin on the direct path
        self._device = torch.device(arguments["device"])
        self._device_buffer: Tensor | None = None
        self._may_share_device = allows_direct({**os.environ, **env})  # until tried, or until it has a link
        self._is_checking = True  # until one whole sync has gone through the device's buffer
        self._dtype = getattr(torch, arguments["dtype"])
        self._images: SentImages | None = None
        masked = masked_ids(config := read_config(self.name)) if vision else ()
        if vision and has_tower:
            processor = ImageProcessor.load(self.name, vision.processor_kwargs)
            self._images = SentImages(processor, VISION_FAMILIES[config.model_type], self._dtype)
        self._child = ChildProcess(
            arguments,
            key=key,
            peer=peer,
            env=env,
            on_progress=on_progress,
            bucket_bytes=bucket_bytes,
            at_fault=at_fault,
        )
        start = "start", [dict(arguments), names, masked, has_tower and not syncs_tower]
        self._most_images: int = self._child.ask(start, computing_counts=True)

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any], key: str) -> None:
        check_engine_args(arguments, key)

    @classmethod
    def check_use(cls, use: EngineUse) -> None:
        check_use(use)

    @classmethod
    def cache_tokens(cls, run: Config, model: ModelConfig, budget: int, max_new_tokens: int) -> int | None:
        return None if sizes_own_cache(model) else cache_tokens(run, budget, max_new_tokens)

    @classmethod
    def start(cls, setup: EngineSetup) -> Self:
        mesh = setup.mesh
        arguments = vllm_arguments(setup.run, setup.config, mesh.device.type, mesh.tp_size, setup.max_new_tokens)
        with plain_folder(arguments["model"]) as folder:  # vLLM would ignore an adapter
            vision = setup.vision if setup.vision and not why_no_images(read_config(folder)) else None
            if vision:
                arguments = with_tower(arguments, setup.config, vision)
            return cls(
                arguments | {"model": folder},
                key=f"models.{setup.name}.calls.generate",
                peer=Peer.meet(mesh, collective_seconds(setup.run)),
                env=setup.config.env,
                on_progress=show_progress,
                at_fault=cache_shortage(setup.config),
                vision=vision,
            )

    def decode(self, rows: Sequence[Rollout], go_on: GoOn) -> None:
        """Steps vLLM, which does nothing between calls. A row's request stays alive there for the next call."""
        self._send_images([row for row in rows if row.remaining_tokens])
        new = self._requests.set_rows(rows, sliced=go_on is not None)
        try:
            while self._requests:
                self._requests.add_tokens(self._child.ask(("step", [self._requests.take_aborted(), new])))
                new = []
                if go_on and not self._agree(go_on):
                    break
        except BaseException:
            self.reset_cache()  # some rows may have missed tokens that their requests would go on from
            raise
        self._forget_images([row for row in rows if not row.finished])

    def _send_images(self, rows: Sequence[Rollout]) -> None:
        """vLLM gets the pixels that the trainer's tower gets, and expands no placeholder itself."""
        if not (most := max((len(row.images) for row in rows), default=0)):
            return
        check_image_count(self._key, most, self._most_images)  # the checks saw only the data's own images
        assert self._images
        if self._images.family.attends_both_ways and self._device.type == "cpu":
            raise causal_attention_refusal(self._key)
        for image in self._images.take_new(rows):
            self._child.ask(("add_image", image))

    def _forget_images(self, unfinished: Sequence[Rollout]) -> None:
        if self._images and (digests := self._images.take_unused(unfinished)):
            self._child.ask(("forget_images", [digests]))

    def _agree(self, go_on: Callable[[], bool]) -> bool:
        """The first rank's answer on every rank, so that all of them pause after the same step."""
        replica = self._peer.replica
        return bool(replica.broadcast(torch.tensor([replica.index == 0 and go_on()], device="cpu")))

    def reset_cache(self) -> None:
        """Aborts all requests. The prefix cache stays until vLLM's own weights change, or until it sleeps."""
        self._requests.abort_all()

    def _abort_requests(self) -> None:
        """Leaves vLLM without requests, and without a step under way."""
        self._requests.abort_all()
        self._child.ask(("drain", [self._requests.take_aborted()]))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Replaces vLLM's weights in place. Any that the direct path brings straight to its process come first.

        `weights` go in buckets through a buffer on the device, or on the plain path through one in host memory.
        """
        self._abort_requests()
        if self._may_share_device:
            self._share_device()
        direct, self._expects_direct = self._expects_direct, False
        self._child.ask(("weights.load", [direct]))
        shared = self._child.shared_memory if self._device_buffer is None else self._device_buffer
        cast = ((name, weight.to(self._dtype)) for name, weight in weights)
        try:
            for entries, data in fill_buckets(cast, len(shared), shared):
                # As built-in types, because the other process may have another version of torch.
                self._child.send(([(entry.name, tuple(entry.shape), entry.offset) for entry in entries], len(data)))
                for chunk in data.split(len(shared)):
                    self._hand_over(chunk)
        except BaseException:
            self.close()  # it must never sample from half of an update
            raise
        self._child.ask(None)
        self._is_checking = False

    def _share_device(self) -> None:
        """Tries once to share a buffer on the device with vLLM's process, and warns if that fails."""
        self._may_share_device, made = False, list[tuple[Tensor, Handle]]()
        answer = attempt(lambda: made.append(share(len(self._child.shared_memory), self._device)))
        if made:
            answer = self._child.ask(("weights.open_buffer", [made[0][1], libraries(self._device)]))
        if answer.problem:
            warn_of_fallback(f"The weight sync to {self._key}", answer.problem)
        else:
            self._device_buffer = made[0][0]

    def _hand_over(self, chunk: Tensor) -> None:
        """Has vLLM's process copy these bytes. Only those of a tensor larger than a bucket are not in a buffer yet."""
        if (buffer := self._device_buffer) is not None:
            buffer[: len(chunk)] = chunk
            finish_copies(buffer)
            if self._child.ask(("device", checksum(chunk) if self._is_checking else None)):
                return
            self._device_buffer = None
            warn_of_fallback(f"The weight sync to {self._key}", "the checksum of what arrived differs")
        self._child.shared_memory[: len(chunk)] = chunk
        self._child.ask(("host", None))

    def direct_receiver(self) -> Receiver:
        self._may_share_device = False
        return _ChildReceiver(self)

    def release_weights(self) -> None:
        self._abort_requests()
        self._child.ask(("weights.release", []))

    def sleep(self) -> None:
        """Frees the cache, and moves the weights to host memory unless released. Any other call wakes the engine."""
        self._abort_requests()
        self._child.ask(("weights.sleep", []))

    def wake(self) -> None:
        self._child.ask(("weights.wake", []))

    def check_alive(self) -> None:
        self._child.check_alive()

    def close(self) -> None:
        """Ends vLLM's process, which also ends when the engine is dropped."""
        self._child.close()


class _ChildReceiver:
    """A `Receiver` that passes each call on to the `DirectReceiver` in vLLM's process."""

    def __init__(self, engine: VllmEngine) -> None:
        self._engine, self._child = engine, engine._child

    def prepare(self, offer: Offer) -> Answer:
        self._engine._abort_requests()  # finding its parts overwrites the weights
        answer: Answer = self._child.ask(("weights.prepare", [offer]))
        return answer

    def connect(self, member: int) -> Answer:
        answer: Answer = self._child.ask(("weights.connect", [member, os.environ.get("GLOO_SOCKET_IFNAME")]))
        return answer

    def incoming(self) -> Iterable[tuple[str, Tensor]]:
        self._engine._expects_direct = True
        return ()
