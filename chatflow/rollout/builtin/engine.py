"""The built-in sampling engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Protocol, Self

import torch
import torch.distributed as dist
from torch import Tensor

from chatflow.flow.call import show_progress
from chatflow.models.language import LanguageModel
from chatflow.models.quiet import quietly
from chatflow.parallel.forwards import Forwards, Replacer, replaced_forwards
from chatflow.rollout.builtin.cpu_layers import small_batch_forwards
from chatflow.rollout.builtin.packed import PackedDecodeBatch
from chatflow.rollout.builtin.padded import PaddedDecodeBatch, cache_is_exact
from chatflow.rollout.builtin.prepacked import SMALL_BATCH_ROWS
from chatflow.rollout.builtin.sampling import sample_tokens
from chatflow.rollout.engine import EngineSetup, GoOn, Rollout, SamplingEngine, by_prompt
from chatflow.rollout.request import SamplingParams

PendingTokens = Callable[[], tuple[list[float], list[float], bool]]
"""Waits for one step's tokens, their log-probs, and whether decoding should go on."""


class DecodeBatch(Protocol):
    """Rows that are decoded together, with their KV cache. A pipeline has one for each stage, to keep all busy."""

    def set_rows(self, rows: Sequence[Rollout]) -> None:
        """Takes all of the batch's unfinished rows, in their order of priority."""

    def step(self) -> tuple[list[Rollout], Tensor] | None:
        """Runs the model, and gives the rows that get a token now with their logits, or None if no row can.

        Only a pipeline's last stage has logits. The caller adds a token to each row before the next step.
        """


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
        self._batches: list[DecodeBatch] = []
        self._batch_of: dict[bytes, int] = {}  # by prompt
        self._small_batch_forwards: Forwards = {}
        self._prepacked_for = 0  # rows

    @contextmanager
    def running(self) -> Iterator[None]:
        # Inference mode is faster, but a model on the padded path may keep a tensor that training then needs.
        mode = torch.inference_mode() if self._model.packed else torch.no_grad()
        with self._whole_weights(), mode, quietly(), self._model.body.running():
            yield

    def decode(self, rows: Sequence[Rollout], go_on: GoOn) -> None:
        if not self._batches:
            if not any(row.remaining_tokens for row in rows):
                return
            self._open_batches(rows)
        fullest = self._assign(rows)
        if self._model.packed and rows and self._prepacked_for <= SMALL_BATCH_ROWS:
            self._prepack(rows, fullest)
        in_flight: dict[DecodeBatch, tuple[list[Rollout], PendingTokens]] = {}
        going = True
        with replaced_forwards(self._small_batch_forwards, Replacer.SMALL_BATCH_GEMM):
            while True:
                for batch in self._batches if going else ():
                    if batch not in in_flight and (step := batch.step()):
                        in_flight[batch] = step[0], self._sample_next(*step, go_on)
                if not in_flight:
                    break
                stepped, sampled = in_flight.pop(next(iter(in_flight)))
                tokens, logprobs, wanted = sampled()
                going &= wanted
                for row, token, logprob in zip(stepped, tokens, logprobs, strict=True):
                    row.add(int(token), logprob)
        if all(row.finished for row in rows):
            self._batches, self._batch_of = [], {}

    def _open_batches(self, rows: Sequence[Rollout]) -> None:
        """One for each stage of the pipeline. They take turns, so that the stages work at once."""
        model = self._model
        if not model.packed:
            self._batches = [
                PaddedDecodeBatch(model.model, self._cache_is_exact, self._cache_tokens, self._on_progress)
            ]
            return
        count = min(
            model.stage.count, len(by_prompt(rows)) + sum(not row.remaining_tokens for row in rows)
        )  # some may change
        budget = self._cache_tokens // count
        self._batches = [
            PackedDecodeBatch(model, budget, self._prefill_tokens, self._on_progress) for _ in range(count)
        ]

    def _prepack(self, rows: Sequence[Rollout], fullest: int) -> None:
        """Once for each set of weights, and again if a batch outgrows the few rows that they were packed for."""
        longest = max(len(row.tokens) + row.remaining_tokens for row in rows)
        at_once = max(min(fullest, self._cache_tokens // len(self._batches) // max(longest - 1, 1)), 2)
        if self._prepacked_for < at_once:
            self._small_batch_forwards = {}  # frees the old copy first
            self._small_batch_forwards, self._prepacked_for = small_batch_forwards(self._model.model, at_once), at_once

    @cached_property
    def _cache_is_exact(self) -> bool:
        return cache_is_exact(self._model.model)

    def _assign(self, rows: Sequence[Rollout]) -> int:
        """A prompt stays in its batch, and a new one goes to the emptiest. Returns the rows of the fullest."""
        groups, loads = by_prompt(rows), [0] * len(self._batches)
        known, self._batch_of = self._batch_of, {}
        for prompt in sorted(groups, key=lambda prompt: prompt not in known):
            self._batch_of[prompt] = index = known.get(prompt, loads.index(min(loads)))
            loads[index] += len(groups[prompt])
        for index, batch in enumerate(self._batches):
            batch.set_rows([row for row in rows if self._batch_of[row.prompt_key] == index])
        return max(loads)

    def _sample_next(self, rows: list[Rollout], logits: Tensor, go_on: GoOn) -> PendingTokens:
        """A replica's first rank samples for all, so no rounding can make them part ways.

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
                sampled = sample_tokens(logits[index], [rows[at] for at in positions], params)
                table[:, index] = torch.stack([column.double() for column in sampled]).cpu()
            table[:, -1] = go_on is None or go_on()
        sending = dist.broadcast(table, replica.ranks[0], replica.group, async_op=True) if replica.size > 1 else None

        def wait() -> tuple[list[float], list[float], bool]:
            if sending:
                sending.wait()
            tokens, logprobs = table.tolist()
            return tokens[:-1], logprobs[:-1], bool(tokens[-1])

        return wait
