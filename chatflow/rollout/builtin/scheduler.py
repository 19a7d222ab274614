"""Continuous batching: decides which rows hold blocks of the KV cache, and which tokens the next step computes."""

import statistics
from array import array
from collections import Counter, deque
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chatflow.data.image_tokens import ImageToken, sharing_keys
from chatflow.rollout.builtin.block_manager import BlockManager
from chatflow.rollout.builtin.layout import Span
from chatflow.rollout.engine import Rollout

MOST_ROWS = 1024
"""In a step. More would hardly be faster, and each has logits for the whole vocabulary."""
LEAST_FORECAST = 16
"""A turn is expected to reach at least its limit divided by this."""
_PREEMPT_AFTER_STEPS = 16  # for which a paused row keeps its blocks while other rows wait for them
_LEAST_GROWTH = 64  # a turn is expected to grow further by at least its limit divided by this
_TURNS_REMEMBERED = 64


@dataclass(eq=False)
class CachedPrompt:
    """A prompt's blocks, which all of its rows read."""

    tokens: NDArray[np.int64]
    blocks: "array[int]"
    slot: int
    """Of the recurrent state after its last token, from which each of its rows starts."""
    rows: int = 0
    """How many running rows have it."""


@dataclass(eq=False)
class _Running:
    """A row that holds blocks."""

    queue: Hashable
    prompt: CachedPrompt
    blocks: "array[int]"
    """The prompt's, and then its own."""
    slot: int
    """Of its recurrent state, which has seen the prompt and the `computed` tokens."""
    room: int = 0
    """How many tokens its own blocks hold."""
    computed: int = 0
    """How many of its own tokens are in them."""
    paused_steps: int = 0


class Scheduled(NamedTuple):
    """The work of one step, in the order in which it must run, and the rows that get a token from it."""

    prompts: dict[CachedPrompt, Span]
    """What the cache lacks of each new prompt. One may read blocks that an earlier one fills."""
    decode: dict[Rollout, Span]
    """Rows that lack only their last token, which is not an image's."""
    extend: dict[Rollout, Span]
    """Rows that lack more, since they were preempted or have received an observation."""
    fresh: dict[Rollout, CachedPrompt]
    """Rows that have no token yet. The first is sampled from their prompt's last hidden state."""

    @property
    def rows(self) -> list[Rollout]:
        return [*self.decode, *self.extend, *self.fresh]


class DecodeScheduler:
    """The scheduler of the built-in engine, which admits rows to the paged KV cache and preempts them.

    A row takes blocks as it grows. When none is left, others give theirs up: first the rows of another queue, then rows
    that are paused while their environment works, and then the latest to be admitted. A preempted row's keys and
    values are computed again when it is next admitted.

    Its decisions depend only on the rows that it is given, so all ranks of a replica make the same ones.
    """

    def __init__(self, blocks: BlockManager, stages: int = 1) -> None:
        """With a pipeline of several `stages`, a step takes only its share of the rows, so that all stages work."""
        self.blocks, self._stages = blocks, stages
        self.waiting: deque[Rollout] = deque()
        """Rows that have tokens to sample and no blocks, in their order of priority."""
        self.running: dict[Rollout, _Running] = {}
        """Rows that have blocks, in the order of their admission."""
        self._prompts: dict[bytes, CachedPrompt] = {}
        self._idle_prompts: dict[bytes, CachedPrompt] = {}  # those of no running row, the longest idle first
        self._queue: Hashable = None
        self._unfinished = Counter[bytes]()  # the queue's rows by their prompt
        self._turn_lengths: deque[int] = deque(maxlen=_TURNS_REMEMBERED)

    def set_rows(self, queue: Hashable, rows: Sequence[Rollout]) -> None:
        """Takes all of a queue's unfinished rows, in their order of priority. Until the next call, only they run."""
        unfinished = set(rows)
        for row in [row for row, state in self.running.items() if state.queue == queue and row not in unfinished]:
            self._free(row)
        self._queue, self._unfinished = queue, Counter(row.prompt_key for row in rows)
        self.waiting = deque(row for row in rows if row.remaining_tokens and row not in self.running)

    def schedule(self, in_flight: Container[Rollout] = ()) -> Scheduled:
        """Gives blocks to the rows of the next step, which are none of those that still wait for an earlier step."""
        sampling = self._sampling_rows()
        step = Scheduled({}, {}, {}, {})
        ready = [row for row in sampling if row not in in_flight]
        for row in ready[: min(-(-len(sampling) // self._stages), MOST_ROWS)]:
            if row in self.running and self._grow(row):
                self._add(row, step)
        if self.waiting:
            self._admit(step, in_flight)
        for key in [key for key in self._idle_prompts if not self._unfinished[key]]:
            self._free_prompt(key)
        return step

    def _sampling_rows(self) -> list[Rollout]:
        """Frees the blocks of finished rows, and returns the queue's running rows that want more tokens."""
        sampling = []
        for row, state in list(self.running.items()):
            if state.queue != self._queue:
                continue
            if row.remaining_tokens:
                state.paused_steps = 0
                sampling.append(row)
                continue
            if not state.paused_steps:
                self._turn_lengths.append(row.turn_length)
            state.paused_steps += 1
            if row.finished:
                self._unfinished[row.prompt_key] -= 1
                self._free(row)
        return sampling

    def _add(self, row: Rollout, step: Scheduled) -> None:
        """Puts the tokens that the cache lacks of a row into the step."""
        state = self.running[row]
        if not row.tokens:
            step.fresh[row] = state.prompt
            return
        new, prompt_length = row.tokens[state.computed :], len(row.prompt)
        start = prompt_length + state.computed
        span = Span(new, start, prompt_length, state.blocks, state.prompt.slot, state.slot, row.images)
        (step.decode if len(new) == 1 and type(new[0]) is not ImageToken else step.extend)[row] = span
        state.computed = len(row.tokens)

    def _grow(self, row: Rollout) -> bool:
        """Gives a row the blocks for its tokens, at others' cost if need be. False if it was itself preempted."""
        state = self.running[row]
        if state.room >= len(row.tokens):
            return True
        needed = self.blocks.blocks_for(len(row.tokens) - state.room)
        if not self._make_room(needed, paused_for=0):
            # The rows before this one are in the step already, and the first of all runs whatever the budget.
            while self.blocks.available < needed and len(self.running) > 1:
                latest = next(reversed(self.running))
                self._free(latest)
                self.waiting.appendleft(latest)
                if latest is row:
                    return False
                self._make_room(needed, paused_for=0)
        state.blocks.extend(self.blocks.allocate() for _ in range(needed))
        state.room += needed * self.blocks.block_size
        return True

    def _admit(self, step: Scheduled, in_flight: Container[Rollout]) -> None:
        """Admits rows in order, as long as there are blocks for what they and the running rows are expected to need.

        Admitting all that fit now would soon preempt most, and reserving their limits would leave the cache empty.
        """
        usual = statistics.median_low(self._turn_lengths) if self._turn_lengths else 0
        sampling = [row for row, state in self.running.items() if row.remaining_tokens and state.queue == self._queue]
        reserved = sum(self._expected_blocks(row, self.running[row].room, usual) for row in sampling)
        while self.waiting and len(sampling) < MOST_ROWS and (row := self.waiting[0]) not in in_flight:
            if not row.remaining_tokens:  # it was preempted in flight, and that step ended its turn
                self.waiting.popleft()
                continue
            needed = self._expected_blocks(row, 0, usual) + self.blocks.state_blocks
            prompt = self._hold_prompt(row, reserved + needed, step)
            if prompt is None:
                return
            state = _Running(self._queue, prompt, prompt.blocks[:], self.blocks.allocate_slot())
            self.running[self.waiting.popleft()] = state
            self._share_forked_blocks(row, state)
            self._grow(row)
            self._add(row, step)
            sampling.append(row)
            reserved += self._expected_blocks(row, state.room, usual)

    def _share_forked_blocks(self, row: Rollout, state: _Running) -> None:
        """Gives a fork the full blocks of the tokens that it took over, if their rollout still holds them."""
        if self.blocks.state_blocks:  # a recurrent state cannot be cut back to the fork, so those are computed again
            return
        if not row.forked_from or (source := self.running.get(row.forked_from[0])) is None:
            return
        # The last token is computed in any case, for its hidden state.
        count = min(row.forked_from[1], source.computed, len(row.tokens) - 1) // self.blocks.block_size
        shared = source.blocks[len(state.blocks) : len(state.blocks) + count]
        self.blocks.hold(shared)
        state.blocks.extend(shared)
        state.room = state.computed = count * self.blocks.block_size

    def _expected_blocks(self, row: Rollout, room: int, usual_length: int) -> int:
        """How many more blocks a row that has `room` for its tokens is expected to need in this turn."""
        limit = row.turn_length + row.remaining_tokens
        growth = max(max(usual_length, limit // LEAST_FORECAST) - row.turn_length, limit // _LEAST_GROWTH, 1)
        # A turn's last token is never fed to the model.
        return max(self.blocks.blocks_for(len(row.tokens) + min(growth, row.remaining_tokens - 1) - room), 0)

    def _hold_prompt(self, row: Rollout, spare: int, step: Scheduled) -> CachedPrompt | None:
        """The row's prompt, if that can be cached with `spare` blocks left or no other row is running."""
        key, blocks = row.prompt_key, self.blocks
        if prompt := self._prompts.get(key):
            prompt.rows += 1
            self._idle_prompts.pop(key, None)
            if self._make_room(spare, _PREEMPT_AFTER_STEPS) or not self.running:
                return prompt
            self._release_prompt(key)
            return None
        keys = sharing_keys(row.prompt, row.prompt_images)
        held = blocks.hold_prefix(keys[:-1])  # the last token is computed in any case, for its hidden state
        missing, known = blocks.blocks_for(len(row.prompt)) - len(held), len(held) * blocks.block_size
        if not self._make_room(missing + blocks.state_blocks + spare, _PREEMPT_AFTER_STEPS) and self.running:
            blocks.release(held)
            return None
        held += [blocks.allocate() for _ in range(missing)]
        blocks.share(keys, held)
        self._prompts[key] = prompt = CachedPrompt(row.prompt, array("i", held), blocks.allocate_slot(), rows=1)
        new = row.prompt[known:].tolist()
        step.prompts[prompt] = Span(
            new, known, len(row.prompt), prompt.blocks, slot=prompt.slot, images=row.prompt_images
        )
        return prompt

    def _make_room(self, needed: int, paused_for: int) -> bool:
        """Takes blocks from those that do not use them now, until `needed` are available. Returns whether they are."""
        resting = self._resting_rows(paused_for)
        while self.blocks.available < needed:
            if self._idle_prompts:
                self._free_prompt(next(iter(self._idle_prompts)))
            elif row := next(resting, None):
                self._free(row)
            else:
                return False
        return True

    def _resting_rows(self, paused_for: int) -> Iterator[Rollout]:
        """Other queues' rows, and then those that have been paused for more than so many steps, the latest first."""
        rows = list(reversed(self.running.items()))
        yield from (row for row, state in rows if state.queue != self._queue)
        yield from (row for row, state in rows if state.queue == self._queue and state.paused_steps > paused_for)

    def _free(self, row: Rollout) -> None:
        state = self.running.pop(row)
        self.blocks.release(state.blocks[len(state.prompt.blocks) :])
        self.blocks.release_slot(state.slot)
        self._release_prompt(row.prompt_key)

    def _release_prompt(self, key: bytes) -> None:
        prompt = self._prompts[key]
        prompt.rows -= 1
        if not prompt.rows:
            self._idle_prompts[key] = prompt

    def _free_prompt(self, key: bytes) -> None:
        del self._idle_prompts[key]
        prompt = self._prompts.pop(key)
        self.blocks.release(prompt.blocks)
        self.blocks.release_slot(prompt.slot)
