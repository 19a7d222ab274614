"""A policy's loss: entropy and the proximal policy beside the log-probs, and the check against the sampler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from chatflow.data.batch import Batch
from chatflow.flow.call import log
from chatflow.roles.objective import Counts, Objective
from chatflow.roles.trainer import Counters


class PolicyObjective(Objective):
    """An objective on a language model's output, which has the log-probs in one row and the entropies in another."""

    proximal: Sequence[Tensor] | Literal["current"] | None = None
    """The trainer's log-probs from before the call: each row's, or "current" where the call is one update."""

    def __init__(
        self,
        loss: Callable[..., Tensor],
        seqs: Batch,
        inputs: Mapping[str, Any],
        *,
        temperature: float,
        entropy_coef: float,
        model: str,
        counters: Counters,
    ) -> None:
        super().__init__(loss, seqs, inputs)
        self.network_options = temperature, "grad" if entropy_coef or self.wants("entropy") else "none"
        self._seqs, self._entropy_coef, self._model, self._counters = seqs, entropy_coef, model, counters

    def share(self, output: Tensor, positions: Sequence[int], counts: Counts) -> Tensor:
        logprobs, entropy = output
        log_gap(self._seqs, positions, logprobs, self._model, self._counters.version)
        proximal = None
        if isinstance(self.proximal, str):
            proximal = logprobs.detach()
        elif self.proximal is not None:
            proximal = torch.cat([self.proximal[at] for at in positions]).to(logprobs.device)
        total = self.evaluate(logprobs, positions, counts, entropy=entropy, proximal=proximal)
        return total - self._entropy_coef * entropy.sum() / counts["token"] if self._entropy_coef else total


def log_gap(seqs: Batch, positions: Sequence[int], logprobs: Tensor, model: str, version: int) -> None:
    """Logs how far `logprobs` are from the sampler's, at the tokens that this version of `model` sampled."""
    gaps = []
    for at, own in zip(positions, logprobs.detach().cpu().split([seqs["length"][at] for at in positions]), strict=True):
        if seqs["sampled_by"][at] == model:
            gaps.append((own.float().numpy() - seqs["logprobs"][at])[seqs["token_versions"][at] == version])
    if any(map(len, gaps)):
        log("logprob_gap", torch.from_numpy(np.concatenate(gaps)).abs())
