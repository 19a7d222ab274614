"""Decoding of any causal model through its own cache, in batches of one length and so no padding."""

import inspect
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chatflow.models.packed.support import rope_switch
from chatflow.models.precision import float32_output
from chatflow.models.probe import agree, is_device_failure, probe_rows
from chatflow.models.routers import Routers
from chatflow.records.shortage import SHORTER_ROWS, Shortage
from chatflow.rollout.builtin.routing_cache import recording_batch
from chatflow.rollout.engine import Rollout

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # transformers 5.17 uses the last two


class PaddedDecoder:
    """The `Decoder` of a model that cannot be packed.

    Runs one batch until its rows' turns have ended. A row that comes back is computed again from its start."""

    def __init__(
        self, model: Any, cache_tokens: int, on_progress: Callable[[], None], routers: Routers | None = None
    ) -> None:
        """With `routers`, rows are told the experts that those choose."""
        self._routers = routers
        self._model, self._cache_tokens, self._on_progress = model, cache_tokens, on_progress
        self._switch = rope_switch(model.config)
        self.reset()

    @cached_property
    def _cached(self) -> bool:
        return cache_is_exact(self._model)

    def reset(self) -> None:
        self._rows: Sequence[Rollout] = ()
        self._places: dict[Rollout, int] = {}  # where each running row is in the sequences and the cache
        self._sequences = torch.empty(0, 0)
        self._cache: Any = None
        self._batch_rows = 0  # how many the running batch began with

    def set_budgets(self, cache_tokens: int, prefill_tokens: int) -> None:
        """A batch's prompts are one pass, so the cache's budget bounds that too."""
        self._cache_tokens = cache_tokens

    def at_fault(self) -> Shortage:
        rows = list(self._places)
        length = max(map(_length, rows), default=0)
        if self._batch_rows <= 1:
            return Shortage(None, f"sampling one row of {length} tokens", ways_out=(SHORTER_ROWS,))
        tokens = self._batch_rows * (length + max((row.remaining_tokens for row in rows), default=0))
        return Shortage("kv_cache_tokens", f"a KV cache of {tokens} tokens", tokens)

    def set_rows(self, queue: Hashable, rows: Sequence[Rollout]) -> None:
        """The rows of any other queue leave the cache."""
        self._rows = rows
        # One that has grown by more than a token has been given an observation.
        going_on = {row for row in rows if _length(row) == self._sequences.shape[1] + 1}
        self._places = {row: place for row, place in self._places.items() if row in going_on}
        if not self._places:
            self._cache = None

    def stepping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self, in_flight: Container[Rollout]) -> tuple[list[Rollout], Tensor] | None:
        """Such a model has no pipeline, so no row is ever in flight."""
        if running := [row for row in self._places if row.remaining_tokens]:
            self._feed(running)
        elif waiting := [row for row in self._rows if row.remaining_tokens]:
            self._start([row for row in waiting if _length(row) == _length(waiting[0])])
        else:
            self._places, self._cache = {}, None
            return None
        cached = self._cached  # whose first use runs the model
        with recording_batch(self._routers, self._places, self._sequences.shape) if self._routers else nullcontext():
            logits, self._cache = _next_logits(self._model, self._sequences, self._cache, cached)
        self._on_progress()
        return list(self._places), logits[list(self._places.values())]

    def _start(self, rows: list[Rollout]) -> None:
        size = max(self._cache_tokens // (_length(rows[0]) + max(row.remaining_tokens for row in rows)), 1)
        distinct: dict[tuple[int, ...], int] = {}
        self._places = {row: distinct.setdefault(tuple(row.whole().tolist()), len(distinct)) for row in rows[:size]}
        self._batch_rows = len(self._places)
        self._sequences, self._cache = torch.tensor(list(distinct), device=self._model.device), None

    def _feed(self, rows: list[Rollout]) -> None:
        kept = [self._places[row] for row in rows]
        index, fed = torch.tensor([kept, [row.tokens[-1] for row in rows]], device=self._model.device)
        if self._sequences.shape[1] == self._switch:
            self._cache = None  # from here on, the earlier keys have other frequencies too
        if self._cache is not None and kept != list(range(len(self._sequences))):
            self._cache.reorder_cache(index)
        self._sequences = torch.cat([self._sequences[index], fed[:, None]], dim=1)
        self._places = {row: place for place, row in enumerate(rows)}


def _length(row: Rollout) -> int:
    return len(row.prompt) + len(row.tokens)


def _next_logits(model: Any, sequences: Tensor, cache: Any, cached: bool) -> tuple[Tensor, Any]:
    parameters = inspect.signature(model.forward).parameters
    name = next((name for name in _CACHE_NAMES if name in parameters), "cache")
    options: dict[str, Any] = {} if cache is None else {name: cache}
    if "logits_to_keep" in parameters:
        options["logits_to_keep"] = 1
    with float32_output(model.get_output_embeddings()):
        output = model(input_ids=sequences if cache is None else sequences[:, -1:], use_cache=cached, **options)
    return output.logits[:, -1].float(), getattr(output, name) if cached else None


def cache_is_exact(model: Any) -> bool:
    """Whether the model's cache can copy and drop rows. If not, each token recomputes its whole row."""
    rows = torch.from_numpy(np.stack([row.tokens for row in probe_rows(model)])).to(model.device)
    config = model.config.get_text_config()
    pad_id = getattr(config, "pad_token_id", None)
    if pad_id is not None and 0 <= pad_id < config.vocab_size:
        rows[0, 3] = pad_id  # a model can sample it, and some count their positions around it
    index = torch.tensor([2, 0, 0, 2], device=model.device)
    try:
        _, cache = _next_logits(model, rows[:, :-2], None, True)
        cache.reorder_cache(index)
        _, cache = _next_logits(model, rows[index, :-1], cache, True)
        logits, _ = _next_logits(model, rows[index], cache, True)
    except Exception as error:  # the model's own code, whose cache may be of any kind
        if is_device_failure(error):
            raise
        return False
    whole, _ = _next_logits(model, rows[index], None, False)
    # A softmax ignores what all logits share, and so must the comparison: GPT-2's -100 would hide any error.
    return agree(logits - logits.mean(1, keepdim=True), whole - whole.mean(1, keepdim=True), model.dtype)
