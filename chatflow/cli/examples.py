"""Shows the data's first row as a model reads it, for `chatflow check`."""

from itertools import groupby
from typing import Any

from chatflow.compiler.splits import DataSplit
from chatflow.config.schema import DataConfig
from chatflow.records.errors import Refused
from chatflow.records.text import as_text
from chatflow.tokenization.examples import encode_row, row_prompt_ids
from chatflow.tokenization.tokenizer import Tokenizer
from chatflow.tokenization.truncation import example_length

_OPEN, _CLOSE = "\u00ab", "\u00bb"  # guillemets, which every encoding of a Western terminal has


def first_prompt(split: DataSplit, data: DataConfig) -> str | None:
    """None where no built-in model reads the data's own prompts."""
    if not split.surveys:
        return None
    tokenizer = split.surveys[0].tokenizer
    return tokenizer.decode(row_prompt_ids(tokenizer, _first_row(split), data.max_prompt_tokens), special=True)


def first_examples(split: DataSplit, data: DataConfig) -> dict[str, list[dict[str, Any]]]:
    """For each column that the flow encodes, the first row's text in pieces, each of which is trained or not."""
    survey = next((survey for survey in split.surveys if survey.encodes), None)
    if survey is None:
        return {}
    columns, limit = survey.encodes[0], data.max_prompt_tokens if data.long_prompts == "truncate" else None
    try:
        examples = encode_row(survey.tokenizer, _first_row(split), columns, limit, survey.context)
    except Refused:
        if survey.tokenizer.as_released:  # a run of the first release, whose rows have not been checked
            return {}
        raise
    shown = {}
    for column, (tokens, mask) in zip(columns, examples, strict=True):
        length = example_length(tokens, mask, survey.context)
        read = slice(-length, None) if survey.keeps_end else slice(length)
        shown[column] = _pieces(survey.tokenizer, tokens[read], mask[read])
    return shown


def describe_examples(examples: dict[str, list[dict[str, Any]]]) -> list[str]:
    lines = []
    for column, pieces in examples.items():
        text = "".join(f"{_OPEN}{piece['text']}{_CLOSE}" if piece["trained"] else piece["text"] for piece in pieces)
        title = f"The first prompt with its {column}, as the model sees it, with {_OPEN}trained tokens{_CLOSE} marked"
        lines += [as_text(title), as_text(text)]
    return lines


def _first_row(split: DataSplit) -> dict[str, Any]:
    return split.dataset.rows([next(iter(split.kept()))])[0]


def _pieces(tokenizer: Tokenizer, tokens: list[int], mask: list[bool]) -> list[dict[str, Any]]:
    pieces, start = [], 0
    for trained, run in groupby(mask):
        end = start + len(list(run))
        text = tokenizer.decode(tokens[start:end], special=True, after=tokens[:start])
        pieces.append({"text": text, "trained": trained})
        start = end
    return pieces
