"""Encodes a prompt together with its completion: as an example to learn from, or as a text to score."""

from collections.abc import Mapping, Sequence
from typing import Any

from chatflow.records.errors import Refused
from chatflow.tokenization.tokenizer import Messages, Prompt, Tokenizer
from chatflow.tokenization.truncation import keep_end


def encode_example(
    tokenizer: Tokenizer, prompt: Prompt, completion: Prompt, max_prompt_tokens: int | None = None
) -> tuple[list[int], list[bool]]:
    """The tokens of prompt and completion as one text, and a mask of those that the model is to write.

    The mask covers each end token, and never position 0.
    """
    if isinstance(prompt, str) and isinstance(completion, str):
        tokens, mask = _text_example(tokenizer, prompt, completion, max_prompt_tokens)
    else:
        opening: Messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if max_prompt_tokens is not None:
            opening = tokenizer.shorten_chat(opening, max_prompt_tokens, None)
        tokens, mask = _chat_example(tokenizer, opening, completion)
    mask[0] = False
    if not any(mask):
        raise Refused("the example has no token to learn; give it a completion by the assistant")
    return tokens, mask


def encode_text(tokenizer: Tokenizer, prompt: Prompt, completion_text: str, max_tokens: int | None = None) -> list[int]:
    """Encodes the text that a classifier scores. Over `max_tokens`, it keeps the start token and the text's end."""
    if isinstance(prompt, str) or not tokenizer.hf.chat_template:
        if isinstance(prompt, str):
            text = prompt + completion_text
        else:
            text = "\n".join(message["content"] for message in _answered(prompt, completion_text))
        ids = tokenizer.started(tokenizer.encode_bare(text)) + tokenizer.end
    else:
        ids = tokenizer.started(tokenizer.encode_bare(tokenizer.render_chat(_answered(prompt, completion_text), None)))
        if tokenizer.end and not _is_closed(tokenizer, ids):
            ids += tokenizer.end
    if max_tokens is not None and len(ids) > max_tokens:
        ids = keep_end(ids, max_tokens, tokenizer.start)
    return ids or tokenizer.example_end()  # a model cannot score no tokens at all


def _is_closed(tokenizer: Tokenizer, ids: list[int]) -> bool:
    """Whether nothing but white space follows the last end token."""
    ends = [i for i, token in enumerate(ids) if token in tokenizer.stop_ids or token in tokenizer.end]
    return bool(ends) and not tokenizer.decode(ids[ends[-1] + 1 :], special=True).strip()


def _text_example(
    tokenizer: Tokenizer, prompt: str, completion: str, limit: int | None
) -> tuple[list[int], list[bool]]:
    opening = tokenizer.prompt_ids(prompt, None)
    tokens = tokenizer.started(tokenizer.encode_bare(prompt + completion))
    # A token that spans the boundary counts as the completion's.
    shared = _common_length(opening, tokens)
    head, rest = tokens[:shared], tokens[shared:]
    if limit is not None and len(opening) > limit:
        # Cut by the prompt's own length, so that both rows of a pair keep the same prompt.
        head = tokenizer.shorten_text(opening, limit)[: (shared - len(opening)) or None]
    if not rest or rest[-1] not in (*tokenizer.stop_ids, *tokenizer.end):
        rest += tokenizer.example_end()
    return head + rest, [False] * len(head) + [True] * len(rest)


def _chat_example(tokenizer: Tokenizer, prompt: Messages, completion: Prompt) -> tuple[list[int], list[bool]]:
    messages = _answered(prompt, completion) if isinstance(completion, str) else [*prompt, *completion]
    tokens = tokenizer.started(tokenizer.encode_bare(tokenizer.render_chat(messages, None)))
    mask = [False] * len(tokens)
    for index in range(min(len(prompt), len(messages) - 1), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        opening = tokenizer.prompt_ids(prompt if index < len(prompt) else messages[:index], None)
        start = _common_length(opening, tokens)
        if start < len(opening) - 1:
            history = tokenizer.started(tokenizer.encode_bare(tokenizer.render_chat(messages[:index], None)))
            if start < len(history) - 1:
                raise Refused(
                    f"the chat template of {tokenizer.hf.name_or_path} rewrites earlier messages, so the "
                    "assistant's tokens cannot be told apart; give the examples as text"
                )
        last = index == len(messages) - 1
        turn = (
            tokens
            if last
            else tokenizer.started(tokenizer.encode_bare(tokenizer.render_chat(messages[: index + 1], None)))
        )
        shared = _common_length(turn, tokens)
        # Some templates write a turn differently once another follows it. Then only a stop token marks its end.
        stable = shared >= len(turn) - 1
        stops = [i for i in range(start, shared if stable else len(tokens)) if tokens[i] in tokenizer.stop_ids]
        end = stops[-1 if stable else 0] + 1 if stops else shared
        mask[start:end] = [True] * (end - start)
    if messages[-1]["role"] == "assistant" and not _is_closed(tokenizer, tokens):
        tokens += tokenizer.example_end()
        mask += [True] * (len(tokens) - len(mask))
    return tokens, mask


def _answered(prompt: Messages, text: str) -> list[Mapping[str, Any]]:
    if prompt and prompt[-1]["role"] == "assistant":
        return [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + text}]
    return [*prompt, {"role": "assistant", "content": text}]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
