"""The built-in sampling engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from chatflow.flow.call import show_progress
from chatflow.models.hooks import Forwards, swapped
from chatflow.models.language import LanguageModel
from chatflow.models.pretrained import quietly
from chatflow.rollout.builtin.cpu_layers import thin_forwards
from chatflow.rollout.builtin.padded import PlainLane, cache_is_exact
from chatflow.rollout.builtin.prepacked import FEW_ROWS
from chatflow.rollout.builtin.sampling import draw
from chatflow.rollout.builtin.scheduler import TunedLane
from chatflow.rollout.engine import EngineSetup, GoOn, Rollout, SamplingEngine, by_prompt
from chatflow.rollout.request import SamplingParams

Lane = TunedLane | PlainLane
Drawn = Callable[[], tuple[list[float], list[float], bool]]
"""Waits for the rows' tokens, their log-probs, and whether to go on."""


class BuiltinEngine(SamplingEngine):
    """The engine that samples from the policy's own network, with continuous batching.

    It keeps its cache and repacked weights until `reset_cache`, and leaves the network as it found it after each slice.
    """

    def __init__(
        self,
        model: LanguageModel,
        cache_tokens: int,
        prefill_tokens: int,
        on_progress: Callable[[], None] = lambda: None,
        whole_weights: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """The budgets are the tokens in the KV cache, and the prompt tokens in one forward pass.

        `on_progress` is called after each forward pass. Inside `whole_weights()`, the model can run.
        """
        self.name, self.context = model.model.name_or_path, model.context
        self._model, self._cache_tokens, self._prefill_tokens = model, cache_tokens, prefill_tokens
        self._on_progress, self._whole_weights = on_progress, whole_weights
        self.reset_cache()

    @classmethod
    def start(cls, setup: EngineSetup) -> Self:
        assert setup.model
        budgets = setup.config.kv_cache_tokens, setup.config.micro_batch_tokens
        return cls(setup.model.network, *budgets, show_progress, setup.model.gathered)

    def for_queue(self) -> "BuiltinEngine":
        budgets = self._cache_tokens, self._prefill_tokens
        return BuiltinEngine(self._model, *budgets, self._on_progress, self._whole_weights)

    def reset_cache(self) -> None:
        self._lanes: list[Lane] = []
        self._lane_of: dict[bytes, int] = {}  # by prompt
        self._thin: Forwards = {}
        self._packed_for = 0  # rows

    @contextmanager
    def running(self) -> Iterator[None]:
        # Inference mode is faster, but a model on the padded path may keep a tensor that training then needs.
        mode = torch.inference_mode() if self._model.packed else torch.no_grad()
        with self._whole_weights(), mode, quietly(), self._model.body.running():
            yield

    def decode(self, rows: Sequence[Rollout], go_on: GoOn) -> None:
        if not self._lanes:
            if not any(row.remaining_tokens for row in rows):
                return
            self._open_lanes(rows)
        fullest = self._deal(rows)
        if self._model.packed and rows and self._packed_for <= FEW_ROWS:
            self._repack(rows, fullest)
        turns: dict[Lane, tuple[list[Rollout], Drawn]] = {}
        going = True
        with swapped(self._thin):
            while True:
                for lane in self._lanes if going else ():
                    if lane not in turns and (step := lane.step()):
                        turns[lane] = step[0], self._draw(*step, go_on)
                if not turns:
                    break
                stepped, drawn = turns.pop(next(iter(turns)))
                tokens, logprobs, wanted = drawn()
                going &= wanted
                for row, token, logprob in zip(stepped, tokens, logprobs, strict=True):
                    row.add(int(token), logprob)
        if all(row.finished for row in rows):
            self._lanes, self._lane_of = [], {}

    def _open_lanes(self, rows: Sequence[Rollout]) -> None:
        """One for each stage of the pipeline. They take turns, so that the stages work at once."""
        model = self._model
        if not model.packed:
            self._lanes = [PlainLane(model.model, self._cache_is_exact, self._cache_tokens, self._on_progress)]
            return
        count = min(
            model.stage.count, len(by_prompt(rows)) + sum(not row.remaining_tokens for row in rows)
        )  # some may change
        budget = self._cache_tokens // count
        self._lanes = [TunedLane(model, budget, self._prefill_tokens, self._on_progress) for _ in range(count)]

    def _repack(self, rows: Sequence[Rollout], fullest: int) -> None:
        """Once for each set of weights, and again if a lane outgrows the few rows that they were packed for."""
        longest = max(len(row.tokens) + row.remaining_tokens for row in rows)
        at_once = max(min(fullest, self._cache_tokens // len(self._lanes) // max(longest - 1, 1)), 2)
        if self._packed_for < at_once:
            self._thin = {}  # frees the old copy first
            self._thin, self._packed_for = thin_forwards(self._model.model, at_once), at_once

    @cached_property
    def _cache_is_exact(self) -> bool:
        return cache_is_exact(self._model.model)

    def _deal(self, rows: Sequence[Rollout]) -> int:
        """A prompt stays in its lane, and a new one goes to the emptiest. Returns the rows of the fullest."""
        groups, loads = by_prompt(rows), [0] * len(self._lanes)
        known, self._lane_of = self._lane_of, {}
        for prompt in sorted(groups, key=lambda prompt: prompt not in known):
            self._lane_of[prompt] = index = known.get(prompt, loads.index(min(loads)))
            loads[index] += len(groups[prompt])
        for index, lane in enumerate(self._lanes):
            lane.offer([row for row in rows if self._lane_of[row.prompt_key] == index])
        return max(loads)

    def _draw(self, rows: list[Rollout], logits: Tensor, go_on: GoOn) -> Drawn:
        """A replica's first rank draws for all, so no rounding can make them part ways.

        Whether to go on travels with the tokens: a message of its own would make the stages wait for each other.
        """
        replica = self._model.mesh.replica_cpu
        table = torch.empty(2, len(rows) + 1, dtype=torch.float64, device="cpu")
        if replica.index == 0:
            alike: dict[SamplingParams, list[int]] = {}
            for position, row in enumerate(rows):
                alike.setdefault(row.params, []).append(position)
            for params, positions in alike.items():
                index = positions if len(alike) > 1 else slice(len(rows))
                drawn = draw(logits[index], [rows[at].stream for at in positions], params)
                table[:, index] = torch.stack([column.double() for column in drawn]).cpu()
            table[:, -1] = go_on is None or go_on()
        sending = dist.broadcast(table, replica.ranks[0], replica.group, async_op=True) if replica.size > 1 else None

        def wait() -> tuple[list[float], list[float], bool]:
            if sending:
                sending.wait()
            tokens, logprobs = table.tolist()
            return tokens[:-1], logprobs[:-1], bool(tokens[-1])

        return wait
