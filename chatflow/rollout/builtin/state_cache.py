"""The recurrent states of a hybrid's Gated DeltaNet layers, which a sequence keeps in place of keys and values."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chatflow.kernels.causal_conv import causal_conv, conv_of_windows
from chatflow.kernels.delta_rule import DeltaInputs, Segments
from chatflow.kernels.fla_delta_rule import rules_for
from chatflow.rollout.builtin.layout import Span, upload


class StateCache:
    """For each layer, the convolution's last inputs and the delta rule's matrices, with a slot for each sequence.

    The tensors are made when their layer first runs, so a rank has only those of its own layers and heads.
    """

    def __init__(self) -> None:
        self.slots = 0
        self.tensors: list[Tensor] = []
        """Two for each layer, in the order of their use, with the slots as their first dimension."""
        self.allocating = False
        """True while a pass makes a tensor, and so after it has failed to."""

    def grow(self, slots: int) -> None:
        """Keeps what the slots hold. Only one tensor at a time exists twice."""
        for index, tensor in enumerate(self.tensors):
            self.tensors[index] = grown = tensor.new_zeros(slots, *tensor.shape[1:])
            grown[: self.slots] = tensor
        self.slots = slots

    def tensor(self, index: int, like: Tensor, *shape: int) -> Tensor:
        if index == len(self.tensors):
            self.allocating = True
            self.tensors.append(like.new_zeros(self.slots, *shape))
            self.allocating = False
        return self.tensors[index]


class CachedRecurrence:
    """The `Recurrence` of one pass, which takes each span's slot from the start of the span to its end."""

    def __init__(self, cache: StateCache, spans: Sequence[Span], device: torch.device) -> None:
        self._cache, self._device, self._calls = cache, device, 0
        self._sizes = np.array([len(span.tokens) for span in spans])
        self._slots = np.array([span.slot for span in spans])
        self._own = self._upload(self._slots)
        self._decoding = bool(self._sizes.max() == 1)
        self._new_prompts = self._upload([span.slot for span in spans if not span.start])
        new_rows = [(span.prompt_slot, span.slot) for span in spans if span.start == span.prompt_length]
        self._new_rows = self._upload(new_rows).view(-1, 2).unbind(1)
        self._windows: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def _upload(self, values: Any) -> Tensor:
        return upload(np.array(values, np.int64), self._device)

    def _next_tensor(self, like: Tensor, *shape: int) -> Tensor:
        """The cache's tensor for this call, in which a prompt begins with zeros and a row with its prompt's state."""
        tensor = self._cache.tensor(self._calls, like, *shape)
        self._calls += 1
        prompts, rows = self._new_rows
        if len(self._new_prompts):
            tensor.index_fill_(0, self._new_prompts, 0)
        if len(rows):
            tensor.index_copy_(0, rows, tensor.index_select(0, prompts))
        return tensor

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        channels, taps = weight.shape
        tails = self._next_tensor(x, taps - 1, channels)
        before = tails.index_select(0, self._own)
        if self._decoding:
            windows = torch.cat([before, x[:, None]], 1)
            tails.index_copy_(0, self._own, windows[:, 1:])
            return conv_of_windows(windows, weight)
        if taps not in self._windows:
            self._windows[taps] = self._edges(taps - 1)
        firsts, of_firsts, of_tails = self._windows[taps]
        joined = torch.cat([x, before.flatten(0, 1)])
        tails.index_copy_(0, self._own, joined[of_tails])
        return causal_conv(x, weight, firsts, joined[of_firsts])

    def _edges(self, tail: int) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that see a span's old tail, and the places of their inputs and of the new tails.

        The places are among the pass's tokens, followed by the old tails.
        """
        starts, tokens = self._sizes.cumsum() - self._sizes, self._sizes.sum()

        def places(spans: Any, offsets: Any) -> Tensor:
            return self._upload(offsets + np.where(offsets < 0, tokens + (spans + 1) * tail, starts[spans]))

        spans, offsets = np.nonzero(np.arange(tail) < self._sizes[:, None])
        windows = places(spans[:, None], offsets[:, None] + np.arange(-tail, 1))
        tails = places(np.arange(len(starts))[:, None], self._sizes[:, None] + np.arange(-tail, 0))
        return places(spans, offsets), windows, tails

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        (_, heads, value_width), rules = inputs.value.shape, rules_for(inputs)
        states = self._next_tensor(inputs.decay, heads, inputs.key.shape[2], value_width)
        if self._decoding and self._in_place:
            among, places = self._in_place
            count = among.stop - among.start
            spread = (x.new_zeros(count, *x.shape[1:]).index_copy_(0, places, x) for x in inputs)
            return rules.step(DeltaInputs(*spread), states[among]).index_select(0, places)
        own = states.index_select(0, self._own)
        if self._decoding:
            output = rules.step(inputs, own)
        else:
            output, own = rules.continued(inputs, self._segments, own)
        states.index_copy_(0, self._own, own)
        return output

    @cached_property
    def _segments(self) -> Segments:
        return Segments(self._sizes.tolist(), [None] * len(self._sizes), self._device)

    @cached_property
    def _in_place(self) -> tuple[slice, Tensor] | None:
        """The slots from the first span's to the last, and each span's place there, if at least half are the spans'.

        Then a token of zeros for each of the others costs less than copying the states out and back.
        """
        among = slice(int(self._slots.min()), int(self._slots.max()) + 1)
        if among.stop - among.start > 2 * len(self._slots):
            return None
        return among, self._upload(self._slots - among.start)
