"""Decoding on the packed path: rows retire and waiting ones take their slots, within the cache's budget."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chatflow.models.hooks import Attend, run_packed
from chatflow.models.language import LanguageModel
from chatflow.models.packed.packing import pack
from chatflow.models.rows import TokenRow, micro_batches
from chatflow.rollout.builtin.kv_cache import DecodeAttention, KVCache, Span, extend_attention, prefill_attention
from chatflow.rollout.engine import Rollout

_PREEMPT_AFTER_STEPS = 16  # steps for which a row that waits on its environment keeps a slot that another wants
_GROWTH = 32  # an episode's slot widens by this many tokens, because each widening copies the cache
_WORTH_A_COPY = 1.125  # the cache is laid out anew if that seats so many times the rows


class _Layout(NamedTuple):
    prompts: int = 0
    prompt_tokens: int = 0
    rows: int = 0
    own_tokens: int = 0


def _own_tokens(row: Rollout) -> int:
    """What a row will have stored when its turn ends. The last token is not fed back."""
    tokens = max(len(row.tokens) + row.remaining_tokens - 1, 1)
    return tokens + -tokens % _GROWTH if row.in_episode else tokens


def _fit(rows: Iterable[Rollout], budget: int) -> _Layout:
    """The layout for as many of the first rows as the budget holds. One runs even if it alone exceeds it."""
    layout, prompts, width, own = _Layout(), set(), 0, 0
    for count, row in enumerate(rows, 1):
        prompts.add(row.prompt_key)
        width, own = max(width, len(row.prompt)), max(own, _own_tokens(row))
        if count > 1 and len(prompts) * width + count * own > budget:
            break
        layout = _Layout(len(prompts), width, count, own)
    return layout


def _compacted(*groups: list[int]) -> list[int]:
    """The slots of the groups, one group after the other, with as many as possible left where they are."""
    order: list[int] = []
    for group in groups:
        span, members = range(len(order), len(order) + len(group)), set(group)
        moving = iter([slot for slot in group if slot not in span])
        order += [slot if slot in members else next(moving) for slot in span]
    return order


def _unscored(tokens: Sequence[int] | NDArray[np.int64]) -> TokenRow:
    return TokenRow(np.asarray(tokens, np.int64), np.zeros(len(tokens), bool))


class PackedDecodeBatch:
    """A row's or a prompt's place in its dict is its slot in the cache."""

    def __init__(
        self, model: LanguageModel, cache_tokens: int, prefill_tokens: int, on_progress: Callable[[], None]
    ) -> None:
        self._model, self._device = model, model.model.device
        self._cache_tokens, self._prefill_tokens, self._on_progress = cache_tokens, prefill_tokens, on_progress
        self._prompt_cache, self._own_cache = KVCache(), KVCache()
        self._running: dict[Rollout, int] = {}  # to how many of its own tokens are stored
        self._prompts: dict[bytes, NDArray[np.int64]] = {}
        self._last_states: dict[bytes, Tensor] = {}
        self._waiting: deque[Rollout] = deque()
        self._paused: list[Rollout] = []  # with their environments, and without a slot
        self._paused_steps: dict[Rollout, int] = {}  # steps since a seated row's turn ended
        self._has_backlog = False

    def set_rows(self, rows: Sequence[Rollout]) -> None:
        """Takes all of the lane's unfinished rows, in their order of priority."""
        unfinished = set(rows)
        self._keep(row for row in self._running if row in unfinished)
        if any(_own_tokens(row) > self._own_cache.tokens for row in self._running):
            oldest = [row for row in rows if row in self._running]
            layout = _fit(oldest, self._cache_tokens)
            self._keep(oldest[: layout.rows])  # the others are computed again when there is room
            self._resize(layout)
        self._waiting = deque(row for row in rows if row.remaining_tokens and row not in self._running)
        self._paused = [row for row in rows if not row.remaining_tokens and row not in self._running]

    def step(self) -> tuple[list[Rollout], Tensor] | None:
        """The rows that can draw a token now, and their logits."""
        self._paused_steps = {
            row: self._paused_steps.get(row, 0) + 1 for row in self._running if not row.remaining_tokens
        }
        limit = _PREEMPT_AFTER_STEPS if self._has_backlog else np.inf
        self._keep(row for row in self._running if not row.finished and self._paused_steps.get(row, 0) <= limit)
        self._admit()
        decoding = list(itertools.takewhile(self._decodes, self._running))
        others = [row for row in itertools.islice(self._running, len(decoding), None) if row.remaining_tokens]
        if not decoding and not others:
            return None
        states = [self._decode(decoding)] if decoding else []
        self._prefill()
        ends = self._extend([row for row in others if row.tokens])
        states += [ends[row] if row.tokens else self._last_states[row.prompt_key] for row in others]
        if not self._model.stage.last:
            return decoding + others, torch.empty(0)
        assert self._model.head
        return decoding + others, self._model.head.logits(self._model.model.get_output_embeddings(), torch.cat(states))

    def _decodes(self, row: Rollout) -> bool:
        """Whether all but its last token is in the cache."""
        return (
            bool(row.remaining_tokens)
            and self._running[row] == len(row.tokens) - 1
            and row.prompt_key in self._last_states
        )

    def _keep(self, kept: Iterable[Rollout]) -> None:
        """Frees the other rows' slots, and brings the rows that decode to the front."""
        rows, decodes = list(self._running), {row: self._decodes(row) for row in kept}
        order = _compacted(*([i for i, row in enumerate(rows) if decodes.get(row) is kind] for kind in (True, False)))
        if order != list(range(len(rows))):
            moved = (self._running[rows[source]] for target, source in enumerate(order) if source != target)
            self._own_cache.arrange(order, max(moved, default=0))
            self._running = {rows[i]: self._running[rows[i]] for i in order}

    def _keep_prompts(self, rows: Iterable[Rollout]) -> None:
        needed, prompts = {row.prompt_key for row in rows}, list(self._prompts)
        if not needed.issuperset(prompts):
            order = _compacted([i for i, prompt in enumerate(prompts) if prompt in needed])
            self._prompt_cache.arrange(order, self._prompt_cache.tokens)
            self._prompts = {prompts[i]: self._prompts[prompts[i]] for i in order}
            self._last_states = {prompt: state for prompt, state in self._last_states.items() if prompt in needed}

    def _admit(self) -> None:
        self._keep_prompts([*self._running, *itertools.islice(self._waiting, 1)])
        self._admit_into_free_slots()
        if self._waiting:
            layout = _fit(itertools.chain(self._running, self._waiting, self._paused), self._cache_tokens)
            more = min(layout.rows - len(self._running), len(self._waiting))
            sampling = sum(bool(row.remaining_tokens) for row in self._running)
            if more > 0 and (more == len(self._waiting) or sampling + more >= sampling * _WORTH_A_COPY):
                self._resize(layout, self._waiting[0])
                self._admit_into_free_slots()
        self._has_backlog = bool(self._waiting)

    def _admit_into_free_slots(self) -> None:
        prompts, own = self._prompt_cache, self._own_cache
        while self._waiting and len(self._running) < own.slots and _own_tokens(row := self._waiting[0]) <= own.tokens:
            if row.prompt_key not in self._prompts:
                if len(self._prompts) == prompts.slots or len(row.prompt) > prompts.tokens:
                    break
                self._prompts[row.prompt_key] = row.prompt
            self._running[self._waiting.popleft()] = 0

    def _resize(self, layout: _Layout, *next_rows: Rollout) -> None:
        self._keep_prompts([*self._running, *next_rows])
        sizes = [(self._prompt_cache, *layout[:2]), (self._own_cache, *layout[2:])]
        for cache, slots, tokens in sorted(sizes, key=lambda size: size[1] * size[2] - size[0].slots * size[0].tokens):
            cache.resize(slots, tokens)  # the one that shrinks goes first

    def _decode(self, rows: list[Rollout]) -> Tensor:
        slot = {prompt: i for i, prompt in enumerate(self._prompts)}
        fed, slots, lengths, places = np.array(
            [(row.tokens[-1], slot[row.prompt_key], len(row.prompt), self._running[row]) for row in rows]
        ).T.copy()
        for row in rows:
            self._running[row] += 1
        attend = DecodeAttention(self._prompt_cache, self._own_cache, slots, lengths, places, self._device)
        return self._run(fed, lengths + places, attend)

    def _prefill(self) -> None:
        """Stores the new prompts, and the state that each ends in."""
        new = [(slot, prompt) for slot, prompt in enumerate(self._prompts) if prompt not in self._last_states]
        fresh = [_unscored(self._prompts[prompt]) for _, prompt in new]
        for batch in micro_batches(fresh, self._prefill_tokens):
            packing = pack([fresh[i] for i in batch], [np.array([len(fresh[i].tokens) - 1]) for i in batch])
            attend = prefill_attention(self._prompt_cache, packing, [new[i][0] for i in batch], self._device)
            states = self._run(packing.tokens, packing.positions, attend)[packing.reads]
            self._last_states.update(zip((new[i][1] for i in batch), states.split(1), strict=True))

    def _extend(self, rows: list[Rollout]) -> dict[Rollout, Tensor]:
        """Stores what the cache lacks of these rows, such as an observation, and gives the state that each ends in."""
        ends: dict[Rollout, Tensor] = {}
        if not rows:
            return ends
        prompt_slot, own_slot = ({key: i for i, key in enumerate(keys)} for keys in (self._prompts, self._running))
        new = [_unscored(row.tokens[self._running[row] :]) for row in rows]
        spans = [
            Span(
                prompt_slot[row.prompt_key], len(row.prompt), own_slot[row], range(self._running[row], len(row.tokens))
            )
            for row in rows
        ]
        for batch in micro_batches(new, self._prefill_tokens, packed=False):  # equal runs share nothing here
            attend = extend_attention(self._prompt_cache, self._own_cache, [spans[i] for i in batch], self._device)
            positions = np.concatenate([spans[i].prompt_tokens + np.array(spans[i].places) for i in batch])
            states = self._run(np.concatenate([new[i].tokens for i in batch]), positions, attend)
            last = states[np.cumsum([len(new[i].tokens) for i in batch]) - 1]
            ends.update(zip((rows[i] for i in batch), last.split(1), strict=True))
        self._running.update((row, len(row.tokens)) for row in rows)
        return ends

    def _run(self, tokens: NDArray[np.int64], positions: NDArray[np.int64], attend: Attend) -> Tensor:
        inputs = torch.from_numpy(np.stack([tokens, positions])).to(self._device)
        states = run_packed(self._model.body.module, inputs[0], inputs[1], attend)
        if not self._model.stage.last:
            self._model.stage.send_forward(states)
        self._on_progress()
        return states
