"""The branches of an agent's episode as columns of one sequence."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chatflow.data.branches import BRANCHES, Branch, Branches
from chatflow.envs.branches import BranchedResult, BranchRecord
from chatflow.roles.sequences import sequence_record
from chatflow.rollout.engine import Rollout
from chatflow.tokenization.tokenizer import Tokenizer


def branched_record(
    source: Mapping[str, Any], episode: Rollout, result: BranchedResult, tokenizer: Tokenizer, **fields: Any
) -> dict[Any, Any]:
    """An episode's sequence. Its tokens are its last branch's, and its per-token values go through all branches."""
    branches = tuple(_branch(episode.branches[record.rollout], record) for record in result.branches)
    if not branches:
        none_sampled = np.zeros(len(episode.prompt), np.bool_)
        record = sequence_record(source, episode.prompt, none_sampled, tokenizer, episode.prompt_images, **fields)
        return record | {BRANCHES: Branches(())}
    last, versions = branches[result.last], np.concatenate([branch.versions for branch in branches])
    after_prompt = np.arange(len(last.tokens)) >= last.prompt_length
    return sequence_record(source, last.tokens, after_prompt, tokenizer, last.images, **fields) | {
        BRANCHES: Branches(branches),
        "mask": last.mask,
        "length": len(versions),
        "logprobs": np.concatenate([branch.logprobs for branch in branches]),
        "token_versions": versions,
        "policy_version": int(versions.min()),
    }


def _branch(row: Rollout, record: BranchRecord) -> Branch:
    sampled = np.array([False] * len(row.prompt) + row.sampled)[: record.length]
    trained = slice(int(sampled[: record.trained_from].sum()), int(sampled.sum()))
    return Branch(
        tokens=row.whole()[: record.length],
        mask=sampled & (np.arange(record.length) >= record.trained_from),
        prompt_length=len(row.prompt),
        logprobs=np.array(row.logprobs[trained], np.float32),
        versions=np.array(row.versions[trained], np.int64),
        prompt=record.prompt,
        transcript=record.transcript,
        text=record.text,
        finish_reason=record.finish_reason,
        images=tuple(placed for placed in row.images if placed.places[-1] < record.length),
    )
