"""The policy role: a causal language model that samples, gives log-probs and trains."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chatflow.data.batch import Batch
from chatflow.flow.call import current_call, log
from chatflow.flow.role import method
from chatflow.models.rows import TokenRow
from chatflow.records.errors import RunFailed
from chatflow.roles.base import Counts
from chatflow.roles.generator import Generator
from chatflow.roles.sequences import token_rows
from chatflow.training.deepspeed.backend import Forward


class Policy(Generator):
    _supplies = ("rows", "entropy", "proximal")

    def _load(self, path: str, **options: Any) -> Any:
        from chatflow.models.language import LanguageModel  # seconds, which the driver need not spend

        return LanguageModel.load(path, **options)

    def _output(self, forward: Forward, rows: Sequence[TokenRow]) -> Tensor:
        logprobs: Tensor = forward(rows, self.run_config.sampling.temperature)[0]
        return logprobs

    @method
    def logprobs(self, seqs: Batch) -> list[Tensor]:
        """The log-prob of each trained token, at the run's temperature."""
        logprobs = self._per_token(seqs)
        if logprobs:
            self._log_gap(seqs, range(len(seqs)), torch.cat(logprobs))
        return logprobs

    def _base_logprobs(self, seqs: Batch) -> list[Tensor]:
        """`logprobs` of the model that the adapters were added to."""
        from chatflow.models.lora import adapters_off

        with adapters_off(self._module.model):
            return self._per_token(seqs)

    @method(writes=True)
    def train(
        self,
        loss: Callable[..., Tensor],
        seqs: Batch,
        *,
        mini_batches: int = 1,
        epochs: int = 1,
        entropy_coef: float = 0.0,
        **inputs: Any,
    ) -> None:
        """As for any model, and `entropy_coef` times the mean entropy of a token is taken off the loss."""
        rows = token_rows(seqs)
        objective = self._objective(loss, seqs, inputs)
        mode = "grad" if entropy_coef or objective.wants("entropy") else "none"
        generate, stale = self.config.calls.get("generate"), self.run_config.schedule.max_staleness > 0
        if stale and not current_call().evaluating:
            self._check_staleness(seqs)
        # Where the sampler's log-probs are not the trainer's, a loss may ask for the trainer's from before the call.
        corrects = objective.wants("proximal") and (
            stale or self._dtype != torch.float32 or (generate is not None and generate.engine == "vllm")
        )
        earlier = self._per_token(seqs) if corrects and mini_batches * epochs > 1 else None

        def share(forward: Forward, positions: Sequence[int], counts: Counts) -> Tensor:
            logprobs, entropy = forward([rows[at] for at in positions], self.run_config.sampling.temperature, mode)
            self._log_gap(seqs, positions, logprobs)
            proximal = logprobs.detach() if corrects else None
            if earlier is not None:
                proximal = torch.cat([earlier[at] for at in positions]).to(logprobs.device)
            values = objective.evaluate(logprobs, positions, entropy=entropy, proximal=proximal)
            total = self._reduce(objective, values, counts)
            return total - entropy_coef * entropy.sum() / counts["token"] if entropy_coef else total

        self._optimize(seqs, objective, share, epochs)

    def _check_staleness(self, seqs: Batch) -> None:
        version, most = self._version - (self._trained_in == self.step), self.run_config.schedule.max_staleness
        sampled = zip(seqs["sampled_by"], seqs["policy_version"], strict=True)
        ages = [version - oldest for model, oldest in sampled if model == self.name]
        log("staleness", ages)
        if max(ages, default=0) > most:
            raise RunFailed(
                f"in step {self.step}, {self.name} was given a row that it sampled {max(ages)} steps of training ago, "
                f"and schedule.max_staleness is {most}; run the command again to sample it afresh"
            )

    def _log_gap(self, seqs: Batch, positions: Sequence[int], logprobs: Tensor) -> None:
        """Compares with the sampler, at the tokens that today's weights drew."""
        gaps = []
        for at, own in zip(
            positions, logprobs.detach().cpu().split([seqs["length"][at] for at in positions]), strict=True
        ):
            if seqs["sampled_by"][at] == self.name:
                gaps.append((own.float().numpy() - seqs["logprobs"][at])[seqs["token_versions"][at] == self._version])
        if any(map(len, gaps)):
            log("logprob_gap", torch.from_numpy(np.concatenate(gaps)).abs())
