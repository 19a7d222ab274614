"""Tells whether a run that the first release began now gets other tokens from the same rows.

That release gave a chat template nothing but the messages, and found a turn by rendering the chat's beginnings. Its
runs hold no record of their tokens, so its way of encoding is kept here, to compare with.
"""

from collections.abc import Mapping
from typing import Any

from chatflow.compiler.flows import calls
from chatflow.compiler.preflight import JobSpec
from chatflow.flow.graph import MethodKind
from chatflow.tokenization.examples import Example, as_chat, common_length, encode_row
from chatflow.tokenization.survey import Survey
from chatflow.tokenization.tokenizer import Messages, Prompt, Tokenizer


def token_warning(job: JobSpec) -> str | None:
    if difference := _first_difference(job):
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
    tokenizer, prompt = survey.tokenizer, row["prompt"]
    try:
        if survey.samples and tokenizer.for_row(row).prompt_ids(prompt, None) != _prompt_ids(tokenizer, prompt):
            return True
        return any(
            example != _example(tokenizer, as_chat(prompt), row[column])
            for columns in survey.encodes
            for column, example in zip(columns, encode_row(tokenizer, row, columns), strict=True)
            if not (isinstance(prompt, str) and isinstance(row[column], str))
        )
    except Exception:  # a template may raise anything, and then that release had no tokens for the row
        return True


def _ids(tokenizer: Tokenizer, messages: Messages, **options: bool) -> list[int]:
    text = tokenizer.hf.apply_chat_template(list(messages), tokenize=False, **options)
    return tokenizer.started(tokenizer.encode_bare(text))


def _prompt_ids(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer.prompt_ids(prompt, None)
    begun = prompt[-1]["role"] == "assistant"
    return _ids(tokenizer, prompt, continue_final_message=begun, add_generation_prompt=not begun)


def _example(tokenizer: Tokenizer, prompt: Messages, completion: Prompt) -> Example:
    if not isinstance(completion, str):
        messages = [*prompt, *completion]
    elif prompt[-1]["role"] == "assistant":
        messages = [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + completion}]
    else:
        messages = [*prompt, {"role": "assistant", "content": completion}]
    tokens = _ids(tokenizer, messages)
    mask = [False] * len(tokens)
    for index in range(min(len(prompt), len(messages) - 1), len(messages)):
        if messages[index]["role"] == "assistant":
            start = common_length(_prompt_ids(tokenizer, prompt if index < len(prompt) else messages[:index]), tokens)
            turn = _ids(tokenizer, messages[: index + 1])
            stable = (shared := common_length(turn, tokens)) >= len(turn) - 1
            stops = [at for at in range(start, shared if stable else len(tokens)) if tokens[at] in tokenizer.stop_ids]
            end = stops[-1 if stable else 0] + 1 if stops else shared
            mask[start:end] = [True] * (end - start)
    if messages[-1]["role"] == "assistant" and not tokenizer.is_closed(tokens):
        tokens += tokenizer.example_end()
    return tokens, [False, *mask[1:], *[True] * (len(tokens) - len(mask))]
