"""Decoding on the packed path: one scheduler, one pool of blocks and one model runner for all of a model's queues."""

import logging
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from chatflow.models.info import shape_of
from chatflow.models.language import LanguageModel
from chatflow.models.memory import is_out_of_memory
from chatflow.models.routers import Routers
from chatflow.parallel.forwards import Forwards, Replacer, replaced_forwards
from chatflow.records.shortage import SHORTER_ROWS, Shortage
from chatflow.rollout.builtin.block_manager import BlockManager
from chatflow.rollout.builtin.cpu_layers import small_batch_forwards
from chatflow.rollout.builtin.model_runner import ModelRunner, has_kernels
from chatflow.rollout.builtin.prepacked import SMALL_BATCH_ROWS
from chatflow.rollout.builtin.scheduler import DecodeScheduler
from chatflow.rollout.engine import Rollout

# Tokens in a block. Small blocks waste less, and large ones spare a GPU's host the time of handing them out.
_BLOCK_SIZE, _BLOCK_SIZE_ON_GPUS = 4, 16
# A prefill pass is not blamed for a lack of memory beside a cache that has so many times its tokens.
_CACHE_DWARFS_PREFILL = 64


class PagedDecoder:
    """The `Decoder` of a model on the packed path."""

    def __init__(
        self,
        model: LanguageModel,
        cache_tokens: int,
        prefill_tokens: int,
        on_progress: Callable[[], None],
        routers: Routers | None = None,
    ) -> None:
        """With `routers`, rows are told the experts that those choose."""
        self._model, self._cache_tokens = model, cache_tokens
        self._block_size = _BLOCK_SIZE_ON_GPUS if has_kernels(model.model.device) else _BLOCK_SIZE
        shape = shape_of(model.model.config.get_text_config())  # of the whole model, so that all its ranks agree
        self._state_tokens = shape.state_tokens(model.model.dtype.itemsize)
        self.runner = ModelRunner(model, self._block_size, prefill_tokens, on_progress, routers)
        self._has_room_to_prepack = True
        self.reset()

    def reset(self) -> None:
        self._free_cache()
        self._small_batch_forwards: Forwards = {}
        self._prepacked_for = 0  # rows

    def set_budgets(self, cache_tokens: int, prefill_tokens: int) -> None:
        self._cache_tokens, self.runner.prefill_tokens = cache_tokens, prefill_tokens

    def at_fault(self) -> Shortage:
        """Outside a prefill pass it is the cache, whose size also bounds the rows that decode together."""
        blocks, cache, running = self.scheduler.blocks, self.runner.cache, self.scheduler.running
        held = max(cache.blocks, blocks.extent) + blocks.slots * blocks.state_blocks
        cached = min(held, blocks.capacity) * self._block_size
        can_shrink = len(running) > 1 or cached > (blocks.capacity - blocks.available) * self._block_size
        prefill = 0 if cache.allocating or self.runner.states.allocating else self.runner.prefilling
        if prefill > 1 and not (can_shrink and cached > _CACHE_DWARFS_PREFILL * prefill):
            return Shortage("micro_batch_tokens", f"a prefill pass of {prefill} tokens", prefill)
        if can_shrink:
            return Shortage("kv_cache_tokens", f"a KV cache of {cached} tokens", cached)
        longest = max((len(row.prompt) + len(row.tokens) for row in running), default=0)
        return Shortage(None, f"sampling one row of {longest} tokens", ways_out=(SHORTER_ROWS,))

    def _free_cache(self) -> None:
        blocks = BlockManager(self._cache_tokens, self._block_size, self._state_tokens)
        self.scheduler = DecodeScheduler(blocks, self._model.stage.count)
        self.runner.reset()
        self._most_blocks: dict[Hashable, int] = {}  # for each queue, an upper bound on its rows' blocks

    def set_rows(self, queue: Hashable, rows: Sequence[Rollout]) -> None:
        self.scheduler.set_rows(queue, rows)
        self._most_blocks[queue] = _most_blocks(rows, self.scheduler.blocks)
        if not any(self._most_blocks.values()):
            self._free_cache()
        elif rows and self._has_room_to_prepack and self._prepacked_for <= SMALL_BATCH_ROWS:
            self._prepack(len(rows))

    def _prepack(self, rows: int) -> None:
        """Once for each set of weights, and again if a batch outgrows the few rows that they were packed for."""
        at_once = max(-(-min(rows, self.scheduler.blocks.capacity) // self._model.stage.count), 2)
        if self._prepacked_for < at_once:
            self._small_batch_forwards = {}  # frees the old copy first
            try:
                self._small_batch_forwards = small_batch_forwards(self._model, at_once)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._has_room_to_prepack = False
                message = "There is no memory for a repacked copy of the weights of %s, so it samples more slowly."
                logging.getLogger("chatflow").warning(message, self._model.model.name_or_path)
            self._prepacked_for = at_once

    def stepping(self) -> AbstractContextManager[None]:
        self.runner.notice_moved_weights()
        return replaced_forwards(self._small_batch_forwards, Replacer.SMALL_BATCH_GEMM)

    def step(self, in_flight: Container[Rollout]) -> tuple[list[Rollout], Tensor] | None:
        step, blocks = self.scheduler.schedule(in_flight), self.scheduler.blocks
        if not (rows := step.rows):
            return None
        most = max(sum(self._most_blocks.values()), blocks.extent)  # finished rows' prompts may have held blocks too
        self.runner.reserve(blocks.extent, min(most, blocks.capacity))
        if blocks.state_blocks:
            self.runner.reserve_states(blocks.slots, blocks.capacity // blocks.state_blocks)
        return rows, self.runner.run(step)


def _most_blocks(rows: Sequence[Rollout], blocks: BlockManager) -> int:
    if any(row.in_episode for row in rows):  # whose length is not known
        return max(blocks.capacity, 1)
    prompts = {row.prompt_key: len(row.prompt) for row in rows}
    lengths = *prompts.values(), *(len(row.tokens) + row.remaining_tokens for row in rows)
    return sum(map(blocks.blocks_for, lengths))
