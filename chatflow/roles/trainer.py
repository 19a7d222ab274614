"""One call of `train`: its epochs and mini-batches, each of which is one optimizer step."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chatflow.config.schema import Config
from chatflow.data.batch import Batch, ids_of
from chatflow.flow.call import current_call, log
from chatflow.models.memory import blaming, until_it_fits
from chatflow.models.rows import TokenRow, unbranched
from chatflow.records.errors import RunFailed
from chatflow.roles.balancing import as_balanced, balancing
from chatflow.roles.loaded_model import DUMMY_ROWS, LoadedModel
from chatflow.roles.objective import Counts, Objective
from chatflow.roles.split_passes import split_large
from chatflow.training.accumulate import AtFault, MicroBatch, forward_only, optimizer_step
from chatflow.training.backend import Update
from chatflow.training.rates import learning_rate


@dataclass
class Counters:
    """The counts of a model's training so far, which its trainer and its generator share."""

    version: int = 0
    """The steps in which it was trained. A sampled token records the version that sampled it."""
    trained_in: int = 0
    """The latest of those steps, or 0 after a restore."""
    skipped_in_a_row: int = 0


@dataclass(frozen=True)
class RowMicroBatch:
    """Some rows of a mini-batch, as `optimizer_step` takes them. A dummy has no `positions`."""

    arguments: Sequence[Any]
    objective: Objective
    positions: Sequence[int]
    counts: Counts

    def loss(self, output: Tensor) -> Tensor:
        """For a policy, `output` is from `LanguageModel.forward`, and goes to `PolicyObjective.share`."""
        return self.objective.share(output, self.positions, self.counts) if self.positions else output.sum()


class _MicroBatches(NamedTuple):
    """The micro-batches of one mini-batch, with the dummy that a rank runs when it has too few."""

    batches: Sequence[MicroBatch]
    dummy: RowMicroBatch
    at_fault: AtFault


class Trainer:
    """The part of a role that trains its model on sequences. In evaluation it only computes and logs the loss."""

    def __init__(self, name: str, run: Config, model: LoadedModel, counters: Counters) -> None:
        self._name, self._run, self._model, self._counters = name, run, model, counters
        self.on_update: list[Callable[[Update], None]] = []
        """Called on every rank after each optimizer step, as by `chatflow verify`."""

    def train(self, seqs: Batch, objective: Objective, mini_batches: int, epochs: int) -> None:
        call, model, rows, ids = current_call(), self._model, objective.network_rows(seqs), ids_of(seqs)
        if mini_batches != len(call.mini_batches) and not call.evaluating:
            raise RunFailed(
                f"{self._name}: train was given mini_batches={mini_batches}, and the flow's call has "
                f"{len(call.mini_batches)}. The driver cuts the mini-batches, so set their number in the flow, and "
                "have an override of train pass it on unchanged."
            )
        if model.network.routers and model.network.routers.loss_weight and not call.evaluating:
            rows = as_balanced(rows)
        position_of = {row: position for position, row in enumerate(ids)}
        for mini_batch in call.mini_batches * (1 if call.evaluating else epochs):
            positions = [position_of[row] for row in mini_batch]

            # The loss is divided by the count of the whole update, over all replicas.
            own = objective.counts(positions)
            forked, *totals = model.mesh.sum([sum(bool(rows[at].branches) for at in positions), *own.values()])
            counts = dict(zip(own, totals, strict=True))
            if not counts[objective.spec.per]:
                continue

            groups = [ids[at][0] for at in positions] if objective.spec.scope == "group" else None
            cut = partial(self._cut, [rows[at] for at in positions], groups, positions, objective, counts, forked > 0)
            if call.evaluating:
                until_it_fits(partial(self._evaluate, cut), model.backend.can_repeat_inference)
                continue
            optimizer = self._run.models[self._name].optimizer
            assert optimizer and model.train_backend
            rate = learning_rate(optimizer, call.step, self._run.steps)
            update = until_it_fits(partial(self._update, cut, rate), model.train_backend.can_repeat_update)
            self._record(update, rate, call.step)
            for observe in self.on_update:
                observe(update)

    def _cut(
        self,
        rows: Sequence[TokenRow],
        groups: Sequence[int] | None,
        positions: Sequence[int],
        objective: Objective,
        counts: Counts,
        forked: bool,
    ) -> _MicroBatches:
        """A mini-batch's `rows`, which have these `positions` in the call, as the current budget divides them.

        `forked` says whether any rank has an episode with several branches.
        """
        model, options = self._model, objective.network_options
        parts = model.micro_batches(rows, groups)
        batches = [
            RowMicroBatch(
                (unbranched([rows[at] for at in part]), *options), objective, [positions[at] for at in part], counts
            )
            for part in parts
        ]
        dummy = RowMicroBatch((DUMMY_ROWS, *options), objective, [], counts)
        at_fault = partial(model.at_fault, rows, groups, parts)
        if not (forked and model.splits_episodes):
            return _MicroBatches(batches, dummy, at_fault)
        has_branches = [any(rows[at].branches for at in part) for part in parts]
        split, at_fault_now = split_large(model, batches, has_branches, dummy, at_fault)
        return _MicroBatches(split, dummy, at_fault_now)

    def _update(self, cut: Callable[[], _MicroBatches], rate: float) -> Update:
        backend, routers = self._model.train_backend, self._model.network.routers
        assert backend
        batches, dummy, at_fault = cut()
        survey = partial(forward_only, backend, [batch.arguments for batch in batches], dummy.arguments, at_fault)
        with balancing(routers, self._model.mesh, survey) if routers else nullcontext():
            return optimizer_step(backend, batches, dummy, rate, at_fault)

    @torch.no_grad()
    def _evaluate(self, cut: Callable[[], _MicroBatches]) -> None:
        batches, dummy, at_fault = cut()
        outputs = forward_only(self._model.backend, [batch.arguments for batch in batches], dummy.arguments, at_fault)
        for index, output in enumerate(outputs):  # only a pipeline's last stage has any
            with blaming(partial(at_fault, [index])):
                batches[index].loss(output)

    def _record(self, update: Update, rate: float, step: int) -> None:
        counters = self._counters
        counters.version += counters.trained_in != step
        counters.trained_in = step
        counters.skipped_in_a_row = counters.skipped_in_a_row + 1 if update.skipped else 0
        if self._model.mesh.rank == 0:
            log("lr", rate)
            log("grad_norm", None if update.skipped else update.grad_norm)
            log("skipped_updates", update.skipped, reduce="sum")
        if counters.skipped_in_a_row >= self._run.faults.max_skipped_updates:
            raise RunFailed(
                f"the gradient of {self._name} was not finite in {counters.skipped_in_a_row} updates in a row "
                f"(faults.max_skipped_updates). Check the rewards and the loss, or lower "
                f"models.{self._name}.optimizer.lr."
            )
