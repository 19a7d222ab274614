"""A policy's loss: entropy and the proximal policy beside the log-probs, and the check against the sampler."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from chatflow.data.batch import Batch
from chatflow.data.routing import routings_of
from chatflow.flow.call import log
from chatflow.models.rows import TokenRow
from chatflow.records.errors import RunFailed
from chatflow.roles.objective import Counts, Objective
from chatflow.roles.sequences import token_rows
from chatflow.roles.trainer import Counters


class PolicyObjective(Objective):
    """An objective on a language model's output, whose rows are log-probs, entropies and any log-probs at `ids`."""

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
        vocabulary: int,
    ) -> None:
        super().__init__(loss, seqs, inputs)
        self.network_options = temperature, "grad" if entropy_coef or self.wants("entropy") else "none"
        self._seqs, self._entropy_coef, self._model, self._counters = seqs, entropy_coef, model, counters
        self._vocabulary = vocabulary
        self._token_ids = _checked_ids(inputs.get("ids"), seqs) if self.wants("logprobs_at_ids") else None

    def network_rows(self, seqs: Batch) -> list[TokenRow]:
        rows = token_rows(seqs, self._model)
        if self._token_ids is None:
            return rows
        known = (ids.long().clamp(0, self._vocabulary - 1).numpy() for ids in self._token_ids)
        return [replace(row, ids=ids) for row, ids in zip(rows, known, strict=True)]

    def share(self, output: Tensor, positions: Sequence[int], counts: Counts) -> Tensor:
        logprobs, entropy, at_ids = output[0], output[1], None
        if self._token_ids is not None:  # a teacher's table of embeddings may be padded further than its student's
            ids = torch.cat([self._token_ids[at] for at in positions]).to(output.device)
            at_ids = output[2:].T.masked_fill((ids < 0) | (ids >= self._vocabulary), -math.inf)
        log_gap(self._seqs, positions, logprobs, self._model, self._counters.version)
        proximal = None
        if isinstance(self.proximal, str):
            proximal = logprobs.detach()
        elif self.proximal is not None:
            proximal = torch.cat([self.proximal[at] for at in positions]).to(logprobs.device)
        total = self.evaluate(logprobs, positions, counts, entropy=entropy, proximal=proximal, logprobs_at_ids=at_ids)
        return total - self._entropy_coef * entropy.sum() / counts["token"] if self._entropy_coef else total


def _checked_ids(column: Any, seqs: Batch) -> list[Tensor]:
    """A loss's input `ids`, which must have a tensor of [trained tokens, k] whole numbers for each row."""
    if not len(seqs):
        return []
    rows = column if isinstance(column, list) and len(column) == len(seqs) else [column] * len(seqs)
    for ids, length in zip(rows, seqs["length"], strict=True):
        is_table = isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point()
        if not is_table or ids.shape != (length, rows[0].shape[1]):
            got = f"{ids.dtype} of shape {list(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
            raise RunFailed(
                f'the loss argument "ids" is {got} for a row of {length} trained tokens. For logprobs_at_ids, give '
                "each row whole numbers of shape [tokens, k] with the same k, as top_logprobs(seqs, k).ids has."
            )
    return rows


def log_gap(seqs: Batch, positions: Sequence[int], logprobs: Tensor, model: str, version: int) -> None:
    """Logs how far `logprobs` are from the sampler's, at the tokens that this version of `model` sampled.

    Under routing replay, a row that an older version began is left out. The trainer replays that version's choice of
    experts for its beginning, while the sampler computed its cache again with the newer one's.
    """
    gaps, routings = [], routings_of(seqs)
    for at, own in zip(positions, logprobs.detach().cpu().split([seqs["length"][at] for at in positions]), strict=True):
        if seqs["sampled_by"][at] == model and not (routings[at] and seqs["policy_version"][at] < version):
            gaps.append((own.float().numpy() - seqs["logprobs"][at])[seqs["token_versions"][at] == version])
    if any(map(len, gaps)):
        log("logprob_gap", torch.from_numpy(np.concatenate(gaps)).abs())
