"""Runs the forward passes that the scheduler asks for, over the paged KV cache."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from chatflow import kernels
from chatflow.models.hooks import AttentionOptions, PassImages, Recurrence, run_packed
from chatflow.models.info import is_hybrid
from chatflow.models.language import LanguageModel
from chatflow.models.routers import Routers
from chatflow.rollout.builtin.cuda_graphs import DecodeGraphs
from chatflow.rollout.builtin.eager_attention import eager_attention
from chatflow.rollout.builtin.images import SpanImages
from chatflow.rollout.builtin.kernel_attention import kernel_attention, kernel_is_right
from chatflow.rollout.builtin.kv_cache import CachedAttend, KVCache
from chatflow.rollout.builtin.layout import PassInputs, PassLayout, Span, prefill_passes, upload
from chatflow.rollout.builtin.routing_cache import RoutingCache
from chatflow.rollout.builtin.scheduler import CachedPrompt, Scheduled
from chatflow.rollout.builtin.state_cache import CachedRecurrence, StateCache

_GROWTH = 1.5  # of the cache at once, because growing copies it


def has_kernels(device: torch.device) -> bool:
    return device.type in kernels.TRITON_DEVICES


class ModelRunner:
    """The model runner of the built-in engine, for one rank of a model on the packed path."""

    def __init__(
        self,
        model: LanguageModel,
        block_size: int,
        prefill_tokens: int,
        on_progress: Callable[[], None],
        routers: Routers | None = None,
    ) -> None:
        self._model, self.prefill_tokens, self._on_progress = model, prefill_tokens, on_progress
        self._block_size, self._hybrid = block_size, is_hybrid(model.model.config)
        # Collectives inside a graph would need all ranks to agree on each recording and each failure.
        # A graph's check runs a step twice, which would put each token into a recurrent state twice.
        can_graph = (
            has_kernels(model.model.device) and not self._hybrid and model.mesh.replica.size == model.mesh.ep_size == 1
        )
        self._graphs = DecodeGraphs(self._static_forward, model.model.device) if can_graph else None
        self._routers = routers
        self.reset()

    def reset(self) -> None:
        """Frees the cache."""
        vision = self._model.vision
        self._images = SpanImages(vision, self._model.holds_tower) if vision else None
        self.cache, self.states = KVCache(self._block_size), StateCache()
        self._routing = self._routers and RoutingCache(self._routers, self._block_size, self._model.model.device)
        self.prefilling = 0
        """The tokens of the prefill pass that is under way, or that has failed."""
        self._prompt_states: WeakKeyDictionary[CachedPrompt, Tensor] = WeakKeyDictionary()
        self._addresses: list[int] = []
        self._drop_graphs()

    def disable_graphs(self) -> None:
        """From now on, every decode step runs eagerly."""
        self._graphs = None

    def _drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.drop()

    def notice_moved_weights(self) -> None:
        """Drops the graphs if the weights are elsewhere now, as they may be each time that ZeRO-3 gathers them."""
        if self._graphs:
            addresses = [each.data_ptr() for each in itertools.chain(self._model.parameters(), self._model.buffers())]
            if addresses != self._addresses:
                self._addresses = addresses
                self._drop_graphs()

    def reserve(self, needed: int, most: int) -> None:
        """Makes the cache at least `needed` blocks large, and no larger than `most` unless that is too few."""
        padding = 1 if self._graphs else 0  # the block that a graph's padding rows write to
        if needed + padding > self.cache.blocks:
            # Graphs must be recorded again when the cache moves, so with them it takes its full size at once.
            ahead = most if self._graphs else min(most, int(_GROWTH * self.cache.blocks))
            self._drop_graphs()
            self.cache.grow(max(ahead if needed <= most else int(_GROWTH * needed), needed) + padding)
            if self._routing:
                self._routing.grow(self.cache.blocks)

    def reserve_states(self, needed: int, most: int) -> None:
        """Likewise for the slots of a hybrid's recurrent states."""
        if needed > self.states.slots:
            self.states.grow(max(min(most, int(_GROWTH * self.states.slots)), needed))

    def run(self, step: Scheduled) -> Tensor:
        """The logits of the step's rows. Only a pipeline's last stage has any."""
        self._prompt_states.update(zip(step.prompts, self._prefill(list(step.prompts.values())), strict=True))
        extended = self._prefill(list(step.extend.values()))
        decoded = [self._decode(list(step.decode.values()))] if step.decode else []
        if self._routing:
            self._routing.hand_out(step)
        if not self._model.stage.last:
            return torch.empty(0)
        assert self._model.head
        states = torch.cat([*decoded, *extended, *(self._prompt_states[prompt] for prompt in step.fresh.values())])
        return self._model.head.logits(self._model.model.get_output_embeddings(), states)

    def _prefill(self, spans: Sequence[Span]) -> list[Tensor]:
        """The hidden state of each span's last token, as [1, width]."""
        last_states: list[Tensor] = []
        indivisible = self._images.indivisible if self._images else lambda _: ()
        for parts, ended in prefill_passes(spans, self.prefill_tokens, indivisible):
            self.prefilling = sum(len(part.tokens) for part in parts)
            states = self._pass(parts, self._images if any(part.images for part in parts) else None)
            lasts = np.cumsum([len(part.tokens) for part in parts])[:ended] - 1
            last_states += states.index_select(0, upload(lasts, states.device))[:, None].unbind()
        self.prefilling = 0
        return last_states

    def _decode(self, spans: Sequence[Span]) -> Tensor:
        spans = list(map(self._images.shifted, spans)) if self._images else spans
        states = self._graphs.decode(spans, self.cache) if self._graphs else None
        if states is None:
            self.disable_graphs()
            return self._pass(spans)
        self._on_progress()
        return states

    def _pass(self, spans: Sequence[Span], images: SpanImages | None = None) -> Tensor:
        """One forward pass of this pipeline stage, which gives a hidden state for each token.

        It needs no `images` if all spans lie after theirs, and have been shifted.
        """
        layout, device = PassLayout(spans, self._block_size), self._model.model.device
        inputs = layout.inputs(layout.buffer().to(device, non_blocking=True))
        eager = cache(partial(eager_attention, layout, device))

        def by_kernel_if_right(query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
            if kernel_is_right(query, keys, values, options):
                return kernel_attention(inputs.tables, query, keys, values, options)
            self.disable_graphs()  # the eager path's shapes vary
            return eager()(query, keys, values, options)

        recurrence = CachedRecurrence(self.states, spans, device) if self._hybrid else None
        attend: CachedAttend = by_kernel_if_right if has_kernels(device) else eager()
        if images:
            inputs = inputs._replace(positions=images.positions(spans, device))
            attend = images.attention(attend, spans, layout, device)
        states = self._forward(inputs, attend, recurrence, images.features(spans) if images else None)
        if not self._model.stage.last:
            self._model.stage.send_forward(states)
        self._on_progress()
        return states

    def _static_forward(self, inputs: PassInputs) -> Tensor:
        """A prefill has come before, so the kernel has passed its check for every layer."""
        return self._forward(inputs, partial(kernel_attention, inputs.tables))

    def _forward(
        self,
        inputs: PassInputs,
        attend: CachedAttend,
        recurrence: Recurrence | None = None,
        images: PassImages | None = None,
    ) -> Tensor:
        attention, vision = self.cache.attention(inputs, attend), self._model.vision
        module = vision.decoder.module if vision else self._model.body.module
        with self._routing.storing(inputs) if self._routing else nullcontext():
            return run_packed(module, inputs.tokens, inputs.positions, attention, recurrence, images)
