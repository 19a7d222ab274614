"""The built-in sampling engine."""

import copy
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Protocol, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from chatflow.flow.call import show_progress
from chatflow.models.fused import fused
from chatflow.models.language import LanguageModel
from chatflow.models.memory import blaming, until_it_fits
from chatflow.models.quiet import quietly
from chatflow.records.errors import Refused
from chatflow.records.shortage import OWN_STATE, Shortage
from chatflow.rollout.builtin.layout import upload
from chatflow.rollout.builtin.padded import PaddedDecoder
from chatflow.rollout.builtin.paged import PagedDecoder
from chatflow.rollout.builtin.sampling import sample_tokens
from chatflow.rollout.engine import EngineSetup, GoOn, Rollout, SamplingEngine
from chatflow.rollout.request import SamplingParams

PendingTokens = Callable[[], tuple[list[float], list[float], bool]]
"""Waits for one step's tokens, their log-probs, and whether decoding should go on."""


class Decoder(Protocol):
    """What keeps a KV cache for rows, and computes the logits of their next tokens."""

    def set_rows(self, queue: Hashable, rows: Sequence[Rollout]) -> None:
        """Takes all of a queue's unfinished rows, in their order of priority. Until the next call, only they run."""

    def stepping(self) -> AbstractContextManager[None]:
        """Surrounds the calls of `step` that follow a `set_rows`."""

    def step(self, in_flight: Container[Rollout]) -> tuple[list[Rollout], Tensor] | None:
        """Runs the model, and gives the rows that get a token now with their logits, or None if no row can.

        Only a pipeline's last stage has logits. A row is `in_flight` until the caller has added its token.
        """

    def reset(self) -> None:
        """Drops all that was computed from the weights."""

    def set_budgets(self, cache_tokens: int, prefill_tokens: int) -> None:
        """Takes budgets that hold from the next `reset`."""

    def at_fault(self) -> Shortage:
        """The work to blame, when the latest step or the sampling from its logits has run out of memory."""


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
        records_routing: bool = False,
    ) -> None:
        """The budgets are the tokens in the KV cache, and the prompt tokens in one forward pass.

        `on_progress` is called after each forward pass. Inside `whole_weights()`, the model can run.
        """
        self.name, self.context = model.model.name_or_path, model.context
        self._model, self._whole_weights = model, whole_weights
        routers = model.routers if records_routing else None
        self.decoder: Decoder = (
            PagedDecoder(model, cache_tokens, prefill_tokens, on_progress, routers)
            if model.packed
            else PaddedDecoder(model.model, cache_tokens, on_progress, routers)
        )
        self._queue = object()
        self._queues_in_use: set[object] = set()  # those that have decoded since the cache was last reset

    @classmethod
    def start(cls, setup: EngineSetup) -> Self:
        assert setup.model
        budgets = setup.config.kv_cache_tokens, setup.config.micro_batch_tokens
        return cls(setup.model.network, *budgets, show_progress, setup.model.gathered, setup.config.routing_replay)

    def for_queue(self) -> Self:
        """All queues share one decoder, so an evaluation between two time slices uses the blocks of the same cache."""
        engine = copy.copy(self)
        engine._queue = object()
        return engine

    def close_queue(self) -> None:
        self._queues_in_use.discard(self._queue)
        if self._queues_in_use:
            self.decoder.set_rows(self._queue, [])
        else:
            self.reset_cache()

    def reset_cache(self) -> None:
        self._queues_in_use.clear()
        self.decoder.reset()

    def set_budgets(self, cache_tokens: int, prefill_tokens: int) -> None:
        self.decoder.set_budgets(cache_tokens, prefill_tokens)
        self.reset_cache()

    @contextmanager
    def running(self) -> Iterator[None]:
        # Inference mode is faster, but a model on the padded path may keep a tensor that training then needs.
        mode = torch.inference_mode() if self._model.packed else torch.no_grad()
        head = self._model.model.get_output_embeddings()  # which is outside the body, and on the last stage only
        with ExitStack() as stack:
            with blaming(lambda: OWN_STATE):
                stack.enter_context(self._whole_weights())
            with mode, quietly(), self._model.body.running(), fused(head) if head else nullcontext():
                yield

    def decode(self, rows: Sequence[Rollout], go_on: GoOn) -> None:
        """After a lack of memory the rows keep their tokens, and only the cache is computed again, as if preempted."""
        if not self._model.vision and any(row.images for row in rows):
            raise Refused(f"{self.name}: a row has images, and this model reads only text")
        mesh, experts = self._model.mesh, self._model.expert_parallel
        if experts and not any(row.remaining_tokens for row in rows):  # the other replicas must not wait for episodes
            experts.serve_while(go_on or (lambda: False))
        until_it_fits(partial(self._decode, rows, go_on), repeatable=mesh.replica.size == mesh.ep_size == 1)

    def _decode(self, rows: Sequence[Rollout], go_on: GoOn) -> None:
        rows = [row for row in rows if not row.finished]
        self._queues_in_use.add(self._queue)
        try:
            self.decoder.set_rows(self._queue, rows)
            with self.decoder.stepping():
                self._run_steps(go_on)
        except BaseException:
            self.reset_cache()  # a step that broke off has left blocks half filled
            for row in rows:
                row.stream_is_ahead = True
            raise
        if all(row.finished for row in rows):
            self.decoder.set_rows(self._queue, [])

    def _run_steps(self, go_on: GoOn) -> None:
        """A pipeline has a step in flight for each of its stages, so that they work at once."""
        steps: deque[tuple[list[Rollout], PendingTokens]] = deque()
        in_flight: set[Rollout] = set()
        going = True
        while True:
            with blaming(self.decoder.at_fault):
                while going and len(steps) < self._model.stage.count and (step := self.decoder.step(in_flight)):
                    steps.append((step[0], self._sample_next(*step, go_on)))
                    in_flight.update(step[0])
            if not steps:
                return
            stepped, sampled = steps.popleft()
            tokens, logprobs, wanted = sampled()
            going &= wanted
            in_flight.difference_update(stepped)
            for row, token, logprob in zip(stepped, tokens, logprobs, strict=True):
                row.add(int(token), logprob)

    def _sample_next(self, rows: list[Rollout], logits: Tensor, go_on: GoOn) -> PendingTokens:
        """A replica's first rank samples for all, so no rounding can make them part ways.

        Whether to go on travels with the tokens: a message of its own would make the stages wait for each other.
        """
        replica = self._model.mesh.replica_cpu
        table = torch.empty(2, len(rows) + 1, dtype=torch.float64, device="cpu")
        if replica.index == 0:
            table[:, :-1] = _tokens_and_logprobs(logits, rows).cpu()  # the step's only wait for the device
            table[:, -1] = go_on is None or go_on()
        sending = dist.broadcast(table, replica.ranks[0], replica.group, async_op=True) if replica.size > 1 else None

        def wait() -> tuple[list[float], list[float], bool]:
            if sending:
                sending.wait()
            tokens, logprobs = table.tolist()
            return tokens[:-1], logprobs[:-1], bool(tokens[-1])

        return wait


def _tokens_and_logprobs(logits: Tensor, rows: Sequence[Rollout]) -> Tensor:
    """[2, rows] on the logits' device. Rows with equal settings are sampled together."""

    def sampled(logits: Tensor, rows: Sequence[Rollout]) -> Tensor:
        return torch.stack([column.double() for column in sample_tokens(logits, rows, rows[0].params)])

    alike: dict[SamplingParams, list[int]] = {}
    for position, row in enumerate(rows):
        alike.setdefault(row.params, []).append(position)
    if len(alike) == 1:
        return sampled(logits, rows)
    table = logits.new_empty(2, len(rows), dtype=torch.float64)
    for positions in alike.values():
        index = upload(np.array(positions), logits.device)
        table[:, index] = sampled(logits[index], [rows[at] for at in positions])
    return table
