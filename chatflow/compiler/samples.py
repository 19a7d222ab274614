"""Writes a step's samples and its held-out completions, and logs the figures that head its metrics."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

from chatflow.compiler.sample_images import thumbnails, with_image_descriptions
from chatflow.config.schema import SamplesConfig
from chatflow.data.batch import Batch, group_runs, ids_of, records_of
from chatflow.data.branches import BRANCHES, Branches, without_branches
from chatflow.data.image_tokens import without_placed_images
from chatflow.data.routing import without_routing
from chatflow.flow.call import current_call, log
from chatflow.storage.folder import Folder
from chatflow.storage.jsonl import encode_rows
from chatflow.storage.sample_files import file_name, write_thumbnails
from chatflow.tracking.estimates import PromptScores


@dataclass(frozen=True)
class SamplesFile:
    """Where one sampler's samples go, and which of them."""

    folder: Folder
    suffix: str
    settings: SamplesConfig
    last_step: int


@dataclass(frozen=True)
class CompletionsFile:
    """Where one sampler's completions of one held-out set go, if anywhere, and the reward at which they pass."""

    folder: Folder | None
    suffix: str
    pass_reward: float


class ByName(NamedTuple):
    """A column of the samples that is merged from several reward models' mappings, each with its prefix for names."""

    columns: dict[str, Any]

    def merged(self, rows: int) -> list[dict[str, Any]]:
        merged: list[dict[str, Any]] = [{} for _ in range(rows)]
        for prefix, column in self.columns.items():
            for row, values in zip(merged, column or [None] * rows, strict=True):
                row |= {prefix + name: value for name, value in (values or {}).items()}
        return merged


def _log_headline(seqs: Batch, reward: Any, ref: Any) -> None:
    """Logs the reward, the KL and the tokens. `reward` and `ref` are columns, or None where the flow has none."""
    log("reward", _plain(reward, len(seqs)))
    _log_tokens(seqs, ref)


def _log_tokens(seqs: Batch, ref: Any) -> None:
    log("completion_tokens", list(seqs["length"]), reduce="sum")
    for own, logprobs in zip(seqs["logprobs"], ref or [None] * len(seqs), strict=True):
        if logprobs is not None:
            log("kl", own.sum(dtype=float) - float(logprobs.double().sum()))


def record_samples(seqs: Batch, reward: Any, ref: Any, returned: Mapping[str, Any], file: SamplesFile) -> None:
    """Logs the headline of all rows, and writes the step's samples file, if it is due, with the `returned` columns."""
    _log_headline(seqs, reward, ref)
    step = current_call().step
    if not file.settings.is_due(step, file.last_step):
        return
    count = sum(map(len, islice(group_runs(ids_of(seqs)), file.settings.max_prompts)))
    _write(file.folder, file.suffix, _rows(seqs, reward, returned, count), returned)


def record_completions(
    seqs: Batch, reward: Any, ref: Any, returned: Mapping[str, Any], file: CompletionsFile
) -> PromptScores | None:
    """Logs a held-out set's headline and writes its completions. Returns the scores, if each sample has just one."""
    if file.folder:
        _write(file.folder, file.suffix, _rows(seqs, reward, returned, len(seqs)), returned)
    _log_headline(seqs, reward, ref)
    rewards = _plain(reward, len(seqs))
    if not all(each is None or isinstance(each, Real) for each in rewards):
        return None
    return PromptScores.of([row[0] for row in ids_of(seqs)], rewards, file.pass_reward)


def record_unrewarded(seqs: Batch, reward: None, ref: Any, returned: Mapping[str, Any], file: CompletionsFile) -> None:
    """As `record_completions`, for a flow that has no reward."""
    if file.folder:
        _write(file.folder, file.suffix, _rows(seqs, reward, returned, len(seqs)), returned)
    _log_tokens(seqs, ref)


def _write(folder: Folder, suffix: str, rows: list[dict[str, Any]], returned: Iterable[str]) -> None:
    """Writes the step's file, and before it the thumbnails of any images, so that a reader finds both."""
    name = file_name(current_call().step, suffix)
    if found := thumbnails(rows):
        write_thumbnails(folder, name, found)
    columns = [each for column in returned for each in (column, f"returned_{column}")]
    folder.write(name, encode_rows(with_image_descriptions(row, columns) for row in rows))


def _rows(seqs: Batch, reward: Any, returned: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The first `count` rows of a file of samples."""
    step = current_call().step
    rows, rewards = records_of(seqs)[:count], _plain(reward, len(seqs))[:count]
    extra = {name: _plain(column, len(seqs))[:count] for name, column in returned.items()}
    samples = [
        {
            "step": step,
            "prompt_index": row["prompt_index"],
            "sample_index": row["sample_index"],
            "prompt": row["prompt"],
            "completion": row["text"],
            "prompt_ids": row["prompt_ids"],
            "completion_ids": row["completion_ids"],
            "logprobs": row["logprobs"],
            "reward": score,
            "finish_reason": row["finish_reason"],
            "policy_version": row["policy_version"],
            "token_versions": row["token_versions"],
            "model": row["sampled_by"],
        }
        | _episode(row)
        for row, score in zip(rows, rewards, strict=True)
    ]
    taken = {"branch_index"} if any(isinstance(row.get(BRANCHES), Branches) for row in rows) else set()
    for name, column in extra.items():
        for sample, value in zip(samples, column, strict=True):
            sample[f"returned_{name}" if name in sample or name in taken else name] = value
    return [each for row, sample in zip(rows, samples, strict=True) for each in _by_branch(row, sample)]


def _by_branch(row: Mapping[str, Any], sample: dict[str, Any]) -> list[dict[str, Any]]:
    """A sample's rows in the file. An agent's episode has one for each branch, and one if it had no turn."""
    if not isinstance(row.get(BRANCHES), Branches):
        return [sample]
    return [
        sample
        | {
            "branch_index": index,
            "prompt": branch.prompt,
            "completion": branch.text,
            "prompt_ids": branch.tokens[: branch.prompt_length],
            "completion_ids": branch.tokens[branch.prompt_length :],
            "completion_mask": branch.mask[branch.prompt_length :].astype(int),
            "logprobs": branch.logprobs,
            "token_versions": branch.versions,
            "env_transcript": branch.transcript,
            "finish_reason": branch.finish_reason,
        }
        for index, branch in enumerate(row[BRANCHES].each)
    ] or [sample | {"branch_index": 0}]


def _episode(row: Mapping[str, Any]) -> dict[str, Any]:
    if row["env_transcript"] is None:
        return {}
    fields = {name: row[name] for name in ("env_reward", "env_transcript", "env_error")}
    return fields | {"completion_mask": row["mask"][len(row["prompt_ids"]) :].astype(int)}


def _plain(column: Any, rows: int) -> list[Any]:
    if isinstance(column, ByName):
        return column.merged(rows)
    if isinstance(column, Batch):
        return [without_placed_images(without_routing(without_branches(row))) for row in records_of(column)]
    if hasattr(column, "tolist"):
        column = column.tolist()
    return column if isinstance(column, list) else [math.nan if column is None else column] * rows
