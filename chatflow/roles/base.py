"""What the built-in roles share: a Hugging Face network that scores rows and trains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from chatflow.config.schema import ModelConfig
from chatflow.data.batch import Batch, from_records, ids_of, records_of
from chatflow.flow.call import current_call, log
from chatflow.flow.role import method
from chatflow.flow.trace import MethodSpec
from chatflow.models.rows import TokenRow, micro_batches
from chatflow.records.errors import RunFailed
from chatflow.roles.objective import Objective, check_loss
from chatflow.roles.resident import Resident
from chatflow.roles.sequences import sample_ids, sequence_record, token_rows
from chatflow.tokenization.examples import encode_example
from chatflow.tokenization.tokenizer import Prompt
from chatflow.training.deepspeed.backend import Forward
from chatflow.training.rates import learning_rate

_FILLER = TokenRow(np.zeros(2, dtype=np.int64), np.array([False, True]))
Counts = Mapping[str, float]  # the tokens, rows and groups of one update, over all ranks


class NetworkRole(Resident):
    _supplies: ClassVar[tuple[str, ...]] = ("rows",)  # arguments that a loss gets by declaring them

    def _output(self, forward: Forward, rows: Sequence[TokenRow]) -> Tensor:
        """What a loss gets as its first argument."""
        output: Tensor = forward(rows)
        return output

    @method
    def encode(self, batch: Batch, *columns: str) -> Batch:
        """Sequences from the data: each prompt with its `completion`, or with each of the named columns."""
        columns, data = columns or ("completion",), self.run_config.data
        limit = data.max_prompt_tokens if data.long_prompts == "truncate" else None
        records = []
        for row in records_of(batch):
            for index, column in enumerate(columns):
                tokens, mask = encode_example(self._tokenizer, row["prompt"], row[column], limit)
                log("cut_off", too_long := len(tokens) > (self._context or len(tokens)))
                if too_long:
                    tokens, mask = self._shorten(row["prompt"], tokens, mask)
                arrays = np.asarray(tokens, dtype=np.int64), np.asarray(mask, dtype=np.bool_)
                records.append(sequence_record(row, *arrays, self._tokenizer, sample_index=index))
        return from_records(sample_ids(ids_of(batch), len(columns)), records)

    def _shorten(self, prompt: Prompt, tokens: list[int], mask: list[bool]) -> tuple[list[int], list[bool]]:
        """An example that is longer than the model's context loses its end."""
        return tokens[: self._context], mask[: self._context]

    @method(writes=True)
    def train(
        self, loss: Callable[..., Tensor], seqs: Batch, *, mini_batches: int = 1, epochs: int = 1, **inputs: Any
    ) -> None:
        """Makes `epochs` passes over `seqs`, each of `mini_batches` updates. `inputs` go to the loss."""
        rows = token_rows(seqs)
        objective = self._objective(loss, seqs, inputs)

        def share(forward: Forward, positions: Sequence[int], counts: Counts) -> Tensor:
            output = self._output(forward, [rows[at] for at in positions])
            return self._reduce(objective, objective.evaluate(output, positions), counts)

        self._optimize(seqs, objective, share, epochs)

    def _objective(self, loss: Callable[..., Tensor], seqs: Batch, inputs: Mapping[str, Any]) -> Objective:
        return Objective(loss, inputs, current_call().columns, ids_of(seqs), seqs["length"])

    @staticmethod
    def _reduce(objective: Objective, values: Tensor, counts: Counts) -> Tensor:
        log("loss", values)
        return values.sum() / counts[objective.spec.per]

    def _optimize(
        self, seqs: Batch, objective: Objective, share: Callable[[Forward, Sequence[int], Counts], Tensor], epochs: int
    ) -> None:
        """Runs the updates. `share` gives a micro-batch's part of the whole update's loss."""
        call, rows, ids = current_call(), token_rows(seqs), ids_of(seqs)
        places = {row: position for position, row in enumerate(ids)}
        for part in call.mini_batches * (1 if call.evaluating else epochs):
            positions = [places[row] for row in part]
            units = ("token", "row", "group")
            counts = dict(zip(units, self.mesh.sum([objective.count(positions, u) for u in units]), strict=True))
            if not counts[objective.spec.per]:
                continue
            together = [ids[at][0] for at in positions] if objective.spec.scope == "group" else None
            splits = self._micro_batches([rows[at] for at in positions], together)
            batches = [[positions[index] for index in split] for split in splits]

            def run(forward: Forward, batch: Sequence[int], counts: Counts = counts) -> Tensor:
                self.progress()
                if not self._module.stage.last:
                    return self._states(forward, rows, batch)
                return share(forward, batch, counts) if batch else self._output(forward, [_FILLER]).sum()

            if call.evaluating:
                self._without_gradients(batches, run)
            else:
                self._update(batches, run)

    def _micro_batches(self, rows: Sequence[TokenRow], together: Sequence[int] | None = None) -> list[list[int]]:
        return micro_batches(rows, self.config.micro_batch_tokens, together, packed=self._module.packed)

    @staticmethod
    def _states(forward: Forward, rows: Sequence[TokenRow], batch: Sequence[int]) -> Tensor:
        """What a pipeline's stage before the last makes of a micro-batch."""
        states: Tensor = forward([rows[at] for at in batch] or [_FILLER])
        return states

    def _update(self, batches: Sequence[Sequence[int]], run: Callable[[Forward, Sequence[int]], Tensor]) -> None:
        assert self._engine and self.config.optimizer
        rate = learning_rate(self.config.optimizer, self.step, self.run_config.steps)
        update = self._engine.update(batches, run, [], rate)
        self._version += self._trained_in != self.step
        self._trained_in = self.step
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if update.skipped else 0
        if self.mesh.rank == 0:
            log("lr", rate)
            log("grad_norm", None if update.skipped else update.grad_norm)
            log("skipped_updates", update.skipped, reduce="sum")
        if self._skipped_in_a_row >= self.run_config.faults.max_skipped_updates:
            raise RunFailed(
                f"the gradient of {self.name} was not finite in {self._skipped_in_a_row} updates in a row "
                f"(faults.max_skipped_updates). Check the rewards and the loss, or lower "
                f"models.{self.name}.optimizer.lr."
            )

    def _without_gradients(
        self, batches: Sequence[Sequence[int]], run: Callable[[Forward, Sequence[int]], Tensor]
    ) -> list[Tensor]:
        stage = self._module.stage

        def run_stage(forward: Forward, batch: Sequence[int]) -> Tensor:
            output = run(forward, batch)
            if stage.last:
                return output
            stage.send_forward(output)
            return torch.zeros(0)

        if self._engine:
            return self._engine.infer(batches, run_stage, [])
        self._held.onload()
        with torch.no_grad():
            return [run_stage(self._module, batch) for batch in batches]

    def _infer(self, rows: Sequence[TokenRow]) -> Tensor:
        """The outputs for all `rows`, end to end, on every rank of the replica."""

        def run(forward: Forward, batch: Sequence[int]) -> Tensor:
            self.progress()
            if not self._module.stage.last:
                return self._states(forward, rows, batch)
            return self._output(forward, [rows[at] for at in batch] or [_FILLER]).float().cpu()

        outputs = torch.cat([torch.zeros(0), *self._without_gradients(self._micro_batches(rows), run)])
        if self.mesh.pp_size == 1:
            return outputs
        replica = self.mesh.replica_cpu
        shared: Tensor = replica.broadcast(outputs.resize_(int(replica.broadcast(torch.tensor(len(outputs))))))
        return shared

    def _per_token(self, seqs: Batch) -> list[Tensor]:
        return list(self._infer(token_rows(seqs)).split(list(seqs["length"])))

    @classmethod
    def _plan(cls, spec: MethodSpec, name: str, arguments: Mapping[str, Any], config: ModelConfig) -> MethodSpec:
        for count in ("n", "mini_batches", "epochs"):
            if type(value := arguments.get(count, 1)) is not int or value < 1:
                raise ValueError(f"{count} must be a whole number from 1, not {value!r}")
        if name != "train":
            return spec
        if config.optimizer is None:
            raise ValueError("this model is frozen; give it an optimizer in the config, as in {lr: 1e-5}")
        loss = check_loss(arguments["loss"], arguments["inputs"], cls._supplies)
        return replace(spec, scope=loss.scope, mini_batches=arguments["mini_batches"])
