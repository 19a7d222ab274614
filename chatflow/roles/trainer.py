"""One call of `train`: its epochs and mini-batches, each of which is one optimizer step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from chatflow.config.schema import Config
from chatflow.data.batch import Batch, ids_of
from chatflow.flow.call import current_call, log
from chatflow.records.errors import RunFailed
from chatflow.roles.loaded_model import DUMMY_ROWS, LoadedModel
from chatflow.roles.objective import Counts, Objective
from chatflow.roles.sequences import token_rows
from chatflow.training.accumulate import forward_only, optimizer_step
from chatflow.training.backend import Update
from chatflow.training.rates import learning_rate


@dataclass
class Counters:
    """How far a model's training has come."""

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


class Trainer:
    """The part of a role that trains its model on sequences. In evaluation it only computes and logs the loss."""

    def __init__(self, name: str, run: Config, model: LoadedModel, counters: Counters) -> None:
        self._name, self._run, self._model, self._counters = name, run, model, counters
        self.on_update: list[Callable[[Update], None]] = []
        """Called on every rank after each optimizer step, as by `chatflow verify`."""

    def train(self, seqs: Batch, objective: Objective, mini_batches: int, epochs: int) -> None:
        call, model, rows, ids = current_call(), self._model, token_rows(seqs), ids_of(seqs)
        if mini_batches != len(call.mini_batches) and not call.evaluating:
            raise RunFailed(
                f"{self._name}: train was given mini_batches={mini_batches}, and the flow's call has "
                f"{len(call.mini_batches)}. The driver cuts the mini-batches, so set their number in the flow, and "
                "have an override of train pass it on unchanged."
            )
        position_of = {row: position for position, row in enumerate(ids)}
        for mini_batch in call.mini_batches * (1 if call.evaluating else epochs):
            positions = [position_of[row] for row in mini_batch]

            # The loss is divided by the count of the whole update, over all replicas.
            own = objective.counts(positions)
            counts = dict(zip(own, model.mesh.sum(list(own.values())), strict=True))
            if not counts[objective.spec.per]:
                continue

            groups = [ids[at][0] for at in positions] if objective.spec.scope == "group" else None
            batches = []
            for indices in model.micro_batches([rows[at] for at in positions], groups):
                chosen = [positions[index] for index in indices]
                arguments = [rows[at] for at in chosen], *objective.network_options
                batches.append(RowMicroBatch(arguments, objective, chosen, counts))
            dummy = RowMicroBatch((DUMMY_ROWS, *objective.network_options), objective, [], counts)

            if call.evaluating:
                self._evaluate(batches, dummy)
                continue
            optimizer = self._run.models[self._name].optimizer
            assert optimizer and model.train_backend
            rate = learning_rate(optimizer, call.step, self._run.steps)
            update = optimizer_step(model.train_backend, batches, dummy, rate)
            self._record(update, rate, call.step)
            for observe in self.on_update:
                observe(update)

    @torch.no_grad()
    def _evaluate(self, batches: Sequence[RowMicroBatch], dummy: RowMicroBatch) -> None:
        outputs = forward_only(self._model.backend, [batch.arguments for batch in batches], dummy.arguments)
        for batch, output in zip(batches, outputs, strict=False):  # only a pipeline's last stage has outputs
            batch.loss(output)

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
