"""Finds a run's held-out completions, and reads one evaluation prompt by prompt."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from hashlib import blake2b
from statistics import fmean
from typing import Any

from chatflow.records.run_files import COMPLETIONS
from chatflow.report.images import by_content, shown_digests, thumbnails_for
from chatflow.report.sample_text import excerpt
from chatflow.report.stored import StoredRun
from chatflow.storage.folder import Folder
from chatflow.storage.sample_files import files_by_step, read_thumbnails, stream_samples, suffix_of

_Key = tuple[int, bytes]


@dataclass(frozen=True)
class HeldOutSet:
    """The files of one held-out set's completions, by step."""

    name: str
    run: Folder
    files: dict[int, list[str]]

    @property
    def path(self) -> str:
        return f"{COMPLETIONS}/{self.name}"


@dataclass(frozen=True)
class PromptResult:
    """How one prompt did in one evaluation."""

    index: int  # of its row in its set
    digest: bytes  # of its text
    reward: float | None  # the mean of its scored samples
    samples: int
    scored: int
    typical: dict[str, Any]  # the excerpt of the sample whose reward is nearest to the mean


def held_out_sets(run: StoredRun) -> dict[str, HeldOutSet]:
    """Empty for a run without held-out prompts, for one that samples none, and for one of the first release."""
    folder = run.folder / COMPLETIONS
    names = [name for name in folder.names() if not folder.is_local or os.path.isdir(str(folder / name))]
    found = {name: files_by_step(folder / name) for name in names}
    return {name: HeldOutSet(name, run.folder, files) for name, files in found.items() if files}


def prompt_results(held_out: HeldOutSet, step: int) -> list[PromptResult]:
    """Of the flow's first sampler, whose reward is the headline. They are in the order of the set."""
    by_prompt, digests = defaultdict[_Key, list[dict[str, Any]]](list), dict[_Key, bytes]()
    folder, name = held_out.run / held_out.path, min(held_out.files[step], key=suffix_of)
    for rows, _ in stream_samples(folder, name):
        index, text = rows[0].get("prompt_index"), json.dumps(by_content(rows[0].get("prompt")), sort_keys=True)
        digest = blake2b(text.encode(), digest_size=16).digest()
        # An agent's `prompt` is its first request, which may differ among a row's samples, or never have been made.
        is_agent = "branch_index" in rows[0] and "env_transcript" in rows[0]
        key = index if isinstance(index, int) else 0, b"" if is_agent else digest
        if key not in digests or (
            rows[0].get("env_transcript") and not any("turns" in each for each in by_prompt[key])
        ):
            digests[key] = digest
        by_prompt[key].append(excerpt(rows))
    results = [_result(key[0], digests[key], by_prompt[key]) for key in sorted(by_prompt)]
    if with_images := [each.typical for each in results if shown_digests(each.typical)]:
        stored = read_thumbnails(folder, name)
        for sample in with_images:
            sample["thumbnails"] = thumbnails_for(sample, stored)
    return results


def _result(index: int, digest: bytes, samples: list[dict[str, Any]]) -> PromptResult:
    if not (scored := [sample for sample in samples if sample["reward"] is not None]):
        return PromptResult(index, digest, None, len(samples), 0, samples[0])
    mean = fmean(sample["reward"] for sample in scored)
    typical = min(scored, key=lambda sample: abs(sample["reward"] - mean))
    return PromptResult(index, digest, mean, len(samples), len(scored), typical)
