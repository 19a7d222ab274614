"""Decoding on the packed path: the forward passes for the rows that the scheduler chooses."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chatflow.models.hooks import Attend, run_packed
from chatflow.models.language import LanguageModel
from chatflow.models.packed.packing import pack
from chatflow.models.rows import TokenRow, micro_batches
from chatflow.rollout.builtin.kv_cache import DecodeAttention, Span, extend_attention, prefill_attention
from chatflow.rollout.builtin.scheduler import DecodeScheduler
from chatflow.rollout.engine import Rollout


class PackedDecodeBatch:
    """The `DecodeBatch` of a model on the packed path: the model runner for one `DecodeScheduler` and its KV cache."""

    def __init__(
        self, model: LanguageModel, cache_tokens: int, prefill_tokens: int, on_progress: Callable[[], None]
    ) -> None:
        self._model, self._device = model, model.model.device
        self._prefill_tokens, self._on_progress = prefill_tokens, on_progress
        self.scheduler = DecodeScheduler(cache_tokens)

    def set_rows(self, rows: Sequence[Rollout]) -> None:
        self.scheduler.set_rows(rows)

    def step(self) -> tuple[list[Rollout], Tensor] | None:
        decode, prefill = self.scheduler.schedule()
        if not decode and not prefill:
            return None
        states = [self._decode(decode)] if decode else []
        self._prefill_prompts()
        extended = self._extend([row for row in prefill if row.tokens])
        states += [extended[row] if row.tokens else self.scheduler.prompt_states[row.prompt_key] for row in prefill]
        if not self._model.stage.last:
            return decode + prefill, torch.empty(0)
        assert self._model.head
        return decode + prefill, self._model.head.logits(self._model.model.get_output_embeddings(), torch.cat(states))

    def _decode(self, rows: list[Rollout]) -> Tensor:
        """Feeds each row's last token, and gives the hidden states."""
        scheduler = self.scheduler
        prompt_slot = {prompt: i for i, prompt in enumerate(scheduler.prompts)}
        tokens, slots, prompt_lengths, cached = np.array(
            [(row.tokens[-1], prompt_slot[row.prompt_key], len(row.prompt), scheduler.running[row]) for row in rows]
        ).T.copy()
        for row in rows:
            scheduler.running[row] += 1
        caches = scheduler.prompt_cache, scheduler.own_cache
        attend = DecodeAttention(*caches, slots, prompt_lengths, cached, self._device)
        return self._run(tokens, prompt_lengths + cached, attend)

    def _prefill_prompts(self) -> None:
        """Caches the keys and values of the newly admitted prompts, and keeps the last hidden state of each."""
        scheduler = self.scheduler
        new = [(slot, key) for slot, key in enumerate(scheduler.prompts) if key not in scheduler.prompt_states]
        prompts = [_unscored(scheduler.prompts[key]) for _, key in new]
        for batch in micro_batches(prompts, self._prefill_tokens):
            packing = pack([prompts[i] for i in batch], [np.array([len(prompts[i].tokens) - 1]) for i in batch])
            attend = prefill_attention(scheduler.prompt_cache, packing, [new[i][0] for i in batch], self._device)
            states = self._run(packing.tokens, packing.positions, attend)[packing.reads]
            scheduler.prompt_states.update(zip((new[i][1] for i in batch), states.split(1), strict=True))

    def _extend(self, rows: list[Rollout]) -> dict[Rollout, Tensor]:
        """Feeds the rows' own tokens that are not cached, such as an observation, and gives each row's last state."""
        last_states: dict[Rollout, Tensor] = {}
        if not rows:
            return last_states
        scheduler, cached = self.scheduler, self.scheduler.running
        prompt_slot, own_slot = ({key: i for i, key in enumerate(keys)} for keys in (scheduler.prompts, cached))
        new = [_unscored(row.tokens[cached[row] :]) for row in rows]
        spans = [
            Span(prompt_slot[row.prompt_key], len(row.prompt), own_slot[row], range(cached[row], len(row.tokens)))
            for row in rows
        ]
        caches = scheduler.prompt_cache, scheduler.own_cache
        # Equal tokens follow different histories here, so they must not count once as a shared prompt does.
        for batch in micro_batches(new, self._prefill_tokens, packed=False):
            attend = extend_attention(*caches, [spans[i] for i in batch], self._device)
            positions = np.concatenate([spans[i].prompt_tokens + np.array(spans[i].places) for i in batch])
            states = self._run(np.concatenate([new[i].tokens for i in batch]), positions, attend)
            last = states[np.cumsum([len(new[i].tokens) for i in batch]) - 1]
            last_states.update(zip((rows[i] for i in batch), last.split(1), strict=True))
        cached.update((row, len(row.tokens)) for row in rows)
        return last_states

    def _run(self, tokens: NDArray[np.int64], positions: NDArray[np.int64], attend: Attend) -> Tensor:
        """One forward pass of this pipeline stage."""
        inputs = torch.from_numpy(np.stack([tokens, positions])).to(self._device)
        states = run_packed(self._model.body.module, inputs[0], inputs[1], attend)
        if not self._model.stage.last:
            self._model.stage.send_forward(states)
        self._on_progress()
        return states


def _unscored(tokens: Sequence[int] | NDArray[np.int64]) -> TokenRow:
    return TokenRow(np.asarray(tokens, np.int64), np.zeros(len(tokens), bool))
