"""Tells whether a run that the first release began now gets other tokens from the same rows.

Its runs hold no record of their tokens, so rows are encoded in both ways and compared.
"""

import copy
from collections.abc import Mapping
from typing import Any

from chatflow.compiler.flows import calls
from chatflow.compiler.preflight import JobSpec
from chatflow.data.dataset import ReleasedDataset
from chatflow.flow.graph import MethodKind
from chatflow.tokenization.examples import encode_row
from chatflow.tokenization.survey import Survey


def token_warning(job: JobSpec) -> str | None:
    if not isinstance(job.train.dataset, ReleasedDataset) and (difference := _first_difference(job)):
        return f"an earlier release began this run, and its tokens now differ: {difference}"
    environments = [node.kwargs.get("env") for node in calls(job.graph, MethodKind.GENERATE)]
    # A function, or a class whose `tools` are a property, shows its tools only once an episode runs.
    if any(env is not None and getattr(env, "tools", True) for env in environments):
        return (
            "an earlier release began this run, and the tokens of its episodes may now differ: tools are offered and "
            "called in the model's own format, and a broken call is answered with an error"
        )
    return None


def _first_difference(job: JobSpec) -> str | None:
    split, dataset = job.train, job.train.dataset
    if dataset.first_reread is not None:
        return f"{dataset.where(dataset.first_reread)} is the first row of which more is read"
    for survey in split.surveys:
        for index, row in zip(split.typical_rows, dataset.rows(split.typical_rows), strict=True):
            if _differs(survey, row):
                return f"{dataset.where(index)} is among the rows with other tokens, or with other tokens trained"
            if survey.tokenizer.template.writes_date and not isinstance(row["prompt"], str):
                return "its chat template writes the date, which from now on stays today's (data.template_date)"
    return None


def _differs(survey: Survey, row: Mapping[str, Any]) -> bool:
    today, released = survey.tokenizer, copy.copy(survey.tokenizer)
    released.as_released, prompt = True, row["prompt"]
    try:
        limit, context = survey.truncates_to, survey.context
        if survey.samples and today.for_row(row).encode_prompt(prompt, limit) != released.encode_prompt(prompt, limit):
            return True
        return any(
            encode_row(today, row, each, limit, context) != encode_row(released, row, each, limit, context)
            for each in survey.encodes
        )
    except Exception:  # that release had no tokens for the row, as for a column that only today's reading understands
        return True
