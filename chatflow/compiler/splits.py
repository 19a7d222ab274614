"""The training or held-out rows that a run uses, once they are checked and over-long prompts are dealt with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from chatflow.compiler.flows import calls, origin, takes_the_data
from chatflow.compiler.row_checks import check_rows
from chatflow.config.schema import Config
from chatflow.data.batch import Batch, from_records
from chatflow.data.dataset import Dataset
from chatflow.flow.graph import Graph, MethodKind
from chatflow.models.info import ModelInfo
from chatflow.records.errors import Refused
from chatflow.roles.registry import role_class
from chatflow.roles.reward import Reward
from chatflow.tokenization.survey import Findings, ReleasedSurvey, Survey
from chatflow.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class PromptLengths:
    """A summary of the lengths of all of a dataset's prompts, in tokens."""

    shortest: int
    median: float
    longest: int


@dataclass(frozen=True)
class DataSplit:
    """The training or the held-out rows, less those that are dropped for their length."""

    dataset: Dataset
    dropped: frozenset[int]
    notes: list[str]
    lengths: PromptLengths | None  # None where no built-in model reads the data's own prompts
    surveys: list[Survey]  # of the models that sample from the rows or encode them
    typical_rows: list[int]  # which between them have every kind of message in the data

    def batch(self, picks: Iterable[tuple[int, int]], first_group: int = 0) -> Batch:
        """The rows at (epoch, index), each a group of its own."""
        epochs, indices = zip(*picks, strict=True)
        rows = zip(self.dataset.rows(indices), epochs, indices, strict=True)
        records = [row | {"prompt_index": index, "_epoch": epoch} for row, epoch, index in rows]
        return from_records([(first_group + slot,) for slot in range(len(records))], records)

    def kept(self) -> Iterable[int]:
        return (index for index in range(len(self.dataset)) if index not in self.dropped)


def check_split(
    dataset: Dataset,
    config: Config,
    graph: Graph,
    tokenizers: Mapping[str, Tokenizer],
    model_info: Mapping[str, ModelInfo],
) -> DataSplit:
    """Reads every row as each model will, and refuses the first that a model could not take."""
    data, limit = config.data, config.data.max_prompt_tokens
    too_long: dict[int, int] = {}
    typical: set[int] = set()
    summary, surveys = None, _surveys(dataset, config, graph, tokenizers, model_info)
    notes = list(dataset.notes)  # which depend on the columns that the surveys require
    found: list[Findings] = [check_rows(survey) for survey in surveys]
    for findings in found:
        typical.update(findings.first_rows.values())
        if len(lengths := np.array(findings.lengths)):
            summary = summary or PromptLengths(int(lengths.min()), float(np.median(lengths)), int(lengths.max()))
            too_long |= {int(at): int(lengths[at]) for at in np.flatnonzero(lengths > (limit or np.inf))}

    closing = []
    if too_long:
        first = min(too_long)
        count = f"{len(too_long):,} of {len(dataset):,} prompts are over {limit} tokens"
        if data.long_prompts == "error" or (data.long_prompts == "drop" and len(too_long) == len(dataset)):
            size = f"about {too_long[first]:,}" if any(first in each.estimated for each in found) else too_long[first]
            raise Refused(
                f"{dataset.where(first)}: this prompt has {size} tokens; {count}. Set "
                "data.long_prompts to drop or truncate, or raise data.max_prompt_tokens."
            )
        done = "dropped" if data.long_prompts == "drop" else "truncated"
        closing.append(f"{count} and are {done}, the first at {dataset.where(first)}")
    notes += [
        warning for survey, each in zip(surveys, found, strict=True) for warning in survey.warnings(each)
    ] + closing
    dropped = frozenset(too_long if data.long_prompts == "drop" else ())
    readers = [survey for survey in surveys if not survey.only_scores]
    return DataSplit(dataset, dropped, notes, summary, readers, sorted(typical))


def _surveys(
    dataset: Dataset,
    config: Config,
    graph: Graph,
    tokenizers: Mapping[str, Tokenizer],
    model_info: Mapping[str, ModelInfo],
) -> list[Survey]:
    """One survey for each tokenizer that samples or encodes, and one for each classifier's."""
    limit = config.data.max_prompt_tokens if config.data.long_prompts == "truncate" else None
    found: dict[tuple[Tokenizer, bool], Survey] = {}
    for node in calls(graph, MethodKind.GENERATE, MethodKind.ENCODE, MethodKind.SCORE):
        scores = node.method_kind is MethodKind.SCORE
        if (name := str(node.model)) not in tokenizers or not takes_the_data(origin(graph, node) if scores else node):
            continue
        kind = ReleasedSurvey if tokenizers[name].as_released else Survey
        info = model_info[name]
        new = kind(dataset, tokenizers[name], name, info.vocabulary, truncates_to=limit)
        keeps_end = issubclass(role_class(name, config.models[name]), Reward)
        new = replace(new, prompt_limit=config.data.max_prompt_tokens, context=info.context, keeps_end=keeps_end)
        survey = found.get((tokenizers[name], scores), new)
        if node.method_kind is MethodKind.ENCODE:
            dataset.require(columns := tuple(node.args[1:]) or ("completion",))
            survey = replace(survey, encodes=list(dict.fromkeys([*map(tuple, survey.encodes), columns])))
        samples = survey.samples or node.method_kind is MethodKind.GENERATE
        found[tokenizers[name], scores] = replace(survey, samples=samples)
    return list(found.values())
