"""Continuous batching: decides which rows hold a slot of the KV cache, and so which run in the next forward pass."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from chatflow.rollout.builtin.kv_cache import KVCache
from chatflow.rollout.engine import Rollout

_PREEMPT_AFTER_STEPS = 16  # for which a paused row keeps its slot while other rows wait for one
_SLOT_GROWTH = 32  # an episode's slot widens by this many tokens at once, because each widening copies the cache
_RESIZE_GAIN = 1.125  # the cache is resized, which copies it, if this many times as many rows can then run


class Scheduled(NamedTuple):
    """The rows that get a token in one step."""

    decode: list[Rollout]
    """Rows whose tokens are all cached but the last. They are in the first slots, in this order."""
    prefill: list[Rollout]
    """The others: rows that are new, were preempted, or have received an observation."""


class _CacheShape(NamedTuple):
    """The number and the width of the slots, for prompts and for the rows' own tokens."""

    prompts: int = 0
    prompt_tokens: int = 0
    rows: int = 0
    own_tokens: int = 0


class DecodeScheduler:
    """The scheduler of one decode batch, which admits rows to the KV cache and preempts them, within a token budget.

    The cache is not paged. It has one slot for each distinct prompt, and one for each running row's own tokens, which
    is wide enough for the rest of that row's turn. A row is paused while its environment works between two turns.
    A preempted row loses its keys and values, which are computed again when it is next admitted.
    """

    def __init__(self, cache_tokens: int) -> None:
        self._cache_tokens = cache_tokens
        self.prompt_cache, self.own_cache = KVCache(), KVCache()
        self.waiting: deque[Rollout] = deque()
        """Rows that have tokens to sample and no slot, in their order of priority."""
        self.running: dict[Rollout, int] = {}
        """Rows that have a slot, in the order of the slots, with how many of their own tokens are cached."""
        self.prompts: dict[bytes, NDArray[np.int64]] = {}
        """Prompts that have a slot, by their keys, in the order of the slots."""
        self.prompt_states: dict[bytes, Tensor] = {}
        """The last hidden state of each prompt that has been prefilled. Its rows' first tokens are sampled from it."""
        self._paused_without_slot: list[Rollout] = []
        self._paused_steps: dict[Rollout, int] = {}  # for how long each row that has a slot has been paused
        self._has_backlog = False  # whether the latest step left rows waiting

    def set_rows(self, rows: Sequence[Rollout]) -> None:
        """Takes all unfinished rows, in their order of priority. Any other row loses its slot."""
        unfinished = set(rows)
        self._keep_running(row for row in self.running if row in unfinished)
        if any(_own_tokens(row) > self.own_cache.tokens for row in self.running):  # a new turn needs wider slots
            by_priority = [row for row in rows if row in self.running]
            shape = _fitting_shape(by_priority, self._cache_tokens)
            self._keep_running(by_priority[: shape.rows])  # preempts the others
            self._resize(shape)
        self.waiting = deque(row for row in rows if row.remaining_tokens and row not in self.running)
        self._paused_without_slot = [row for row in rows if not row.remaining_tokens and row not in self.running]

    def schedule(self) -> Scheduled:
        """Frees the slots of finished and long paused rows, admits waiting ones, and returns the next step's rows."""
        self._paused_steps = {
            row: self._paused_steps.get(row, 0) + 1 for row in self.running if not row.remaining_tokens
        }
        self._keep_running(row for row in self.running if not row.finished and not self._should_preempt(row))
        self._admit()
        decode = list(itertools.takewhile(self._can_decode, self.running))
        others = itertools.islice(self.running, len(decode), None)
        return Scheduled(decode, [row for row in others if row.remaining_tokens])

    def _should_preempt(self, row: Rollout) -> bool:
        """Whether the row has been paused for so long that a waiting one should have its slot."""
        return self._has_backlog and self._paused_steps.get(row, 0) > _PREEMPT_AFTER_STEPS

    def _can_decode(self, row: Rollout) -> bool:
        """Whether the row needs another token, and all of it but its last token is cached."""
        return (
            bool(row.remaining_tokens)
            and self.running[row] == len(row.tokens) - 1
            and row.prompt_key in self.prompt_states
        )

    def _keep_running(self, kept: Iterable[Rollout]) -> None:
        """Frees all other rows' slots, and moves the rows that can decode into the first slots."""
        rows, decodes = list(self.running), {row: self._can_decode(row) for row in kept}
        order = _compacted(*([i for i, row in enumerate(rows) if decodes.get(row) is kind] for kind in (True, False)))
        if order != list(range(len(rows))):
            moved = (self.running[rows[source]] for target, source in enumerate(order) if source != target)
            self.own_cache.arrange(order, max(moved, default=0))
            self.running = {rows[i]: self.running[rows[i]] for i in order}

    def _keep_prompts(self, rows: Iterable[Rollout]) -> None:
        """Frees the slots of the prompts that none of `rows` has."""
        needed, prompts = {row.prompt_key for row in rows}, list(self.prompts)
        if not needed.issuperset(prompts):
            order = _compacted([i for i, prompt in enumerate(prompts) if prompt in needed])
            self.prompt_cache.arrange(order, self.prompt_cache.tokens)
            self.prompts = {prompts[i]: self.prompts[prompts[i]] for i in order}
            self.prompt_states = {prompt: state for prompt, state in self.prompt_states.items() if prompt in needed}

    def _admit(self) -> None:
        """Gives slots to waiting rows: first those that are free, and then, if it is worth the copy, by a resize."""
        self._keep_prompts([*self.running, *itertools.islice(self.waiting, 1)])
        self._admit_into_free_slots()
        if self.waiting:
            everyone = itertools.chain(self.running, self.waiting, self._paused_without_slot)
            shape = _fitting_shape(everyone, self._cache_tokens)
            more = min(shape.rows - len(self.running), len(self.waiting))
            sampling = sum(bool(row.remaining_tokens) for row in self.running)
            if more > 0 and (more == len(self.waiting) or sampling + more >= sampling * _RESIZE_GAIN):
                self._resize(shape, self.waiting[0])
                self._admit_into_free_slots()
        self._has_backlog = bool(self.waiting)

    def _admit_into_free_slots(self) -> None:
        """Admits rows in order, up to the first for which there is no slot, or none that is wide enough."""
        prompts, own = self.prompt_cache, self.own_cache
        while self.waiting and len(self.running) < own.slots and _own_tokens(row := self.waiting[0]) <= own.tokens:
            if row.prompt_key not in self.prompts:
                if len(self.prompts) == prompts.slots or len(row.prompt) > prompts.tokens:
                    break
                self.prompts[row.prompt_key] = row.prompt
            self.running[self.waiting.popleft()] = 0

    def _resize(self, shape: _CacheShape, *next_rows: Rollout) -> None:
        """Gives both caches this shape, and keeps what the running rows and `next_rows` need."""
        self._keep_prompts([*self.running, *next_rows])
        sizes = [(self.prompt_cache, *shape[:2]), (self.own_cache, *shape[2:])]
        for cache, slots, tokens in sorted(sizes, key=lambda size: size[1] * size[2] - size[0].slots * size[0].tokens):
            cache.resize(slots, tokens)  # the one that shrinks goes first, so that the budget holds in between


def _own_tokens(row: Rollout) -> int:
    """How wide the row's slot must be until its turn ends. Its last token is never fed to the model."""
    tokens = max(len(row.tokens) + row.remaining_tokens - 1, 1)
    return tokens + -tokens % _SLOT_GROWTH if row.in_episode else tokens


def _fitting_shape(rows: Iterable[Rollout], budget: int) -> _CacheShape:
    """The shape for as many of the first rows as `budget` tokens hold. The first row runs even if it exceeds them."""
    shape, prompts, width, own = _CacheShape(), set(), 0, 0
    for count, row in enumerate(rows, 1):
        prompts.add(row.prompt_key)
        width, own = max(width, len(row.prompt)), max(own, _own_tokens(row))
        if count > 1 and len(prompts) * width + count * own > budget:
            break
        shape = _CacheShape(len(prompts), width, count, own)
    return shape


def _compacted(*groups: list[int]) -> list[int]:
    """The groups' slots without gaps, one group after the other. As many as possible stay in place, to save copies."""
    order: list[int] = []
    for group in groups:
        span, members = range(len(order), len(order) + len(group)), set(group)
        moving = iter([slot for slot in group if slot not in span])
        order += [slot if slot in members else next(moving) for slot in span]
    return order
