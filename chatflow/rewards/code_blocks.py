"""Finds the program in a completion. Nothing here parses a model's code: that happens in the sandbox."""

import re
import textwrap
from collections.abc import Collection, Iterator

from chatflow.rewards.answers import without_reasoning

_FENCE = re.compile(r"(?P<indent>[ \t]*)(?P<marks>`{3,}+|~{3,}+)[ \t]*+(?P<language>[\w+#.-]*+)[^`]*")
_FENCE_AFTER_WORDS = re.compile(r"^([^`\n]*[^`\s])[ \t]*(```(?i:python3?|py))[ \t]*$", re.MULTILINE)
_CODE_AFTER_FENCE = re.compile(r"^(```(?i:python3?|py)) +(?=(?:def|class|import|from) )", re.MULTILINE)
_MOST_STEPS = 20  # blocks before the answer, in which its helpers are looked for
_PYTHON = ("", "python", "python3", "py", "py3")
_TAG = re.compile(r"^[ \t]*<(?:answer|code|solution)>|</(?:answer|code|solution)>[ \t]*$", re.MULTILINE)
_DEFINITION = re.compile(r"^(?:(?:async )?def +(\w+)|class +(\w+)|(\w+) *(?::[^=\n]*)?=(?!=))", re.MULTILINE)
_IMPORT = re.compile(r"^(?:from +[\w.]+ +)?import +([\w., ]+)$", re.MULTILINE)
CODE_START = re.compile(r"^(?:(?:async )?def \w|class \w|import \w|from [\w.]+ import |@\w|[\w, ]+ = |print\()", re.M)
# A sentence, or what is left of a stop string such as "\ndef".
_AFTER_CODE = re.compile(r"^(?:[*A-Z][\w'*]*[:,]? [A-Za-z`]|[*A-Z][\w *]*:\**$|(?:def|class|if|print\(?) ?\Z)", re.M)


def candidate_programs(completion: str, names: Collection[str]) -> list[str]:
    """The texts that may be the completion's program, of which the first that compiles is meant.

    `names` are those that the tests call. There are none for a program that works on standard streams.
    """
    text = _TAG.sub("", without_reasoning(completion.replace("\r\n", "\n")))
    text = _FENCE_AFTER_WORDS.sub(r"\1\n\2", text)
    text = _CODE_AFTER_FENCE.sub(r"\1\n", text)
    blocks = list(_fenced_blocks(text))
    answers = [index for index, block in enumerate(blocks) if _is_answer(block, names)]
    if answers:
        return [_with_what_it_needs(blocks[answers[-1]], blocks[: answers[-1]], names)]
    # The prompt may have opened the fence, so that the code is what stands before the first one.
    bare = re.split(r"^```", text, maxsplit=1, flags=re.MULTILINE)[0]
    found = [each for each in dict.fromkeys([text, *_without_prose(bare)]) if each.strip()]
    if bare.strip() and bare.lstrip("\n").startswith(("  ", "\t")):  # the body of a function that the prompt began
        return found
    if blocks and not _is_answer(bare, names):
        return ([block for block in blocks if _DEFINITION.search(block)] or blocks)[-1:]
    return [each for each in found if _is_answer(each, names)] or found


def _defined_names(code: str) -> set[str]:
    imported = {word for found in _IMPORT.findall(code) for word in re.findall(r"\w+", found)} - {"as"}
    return imported | {"".join(found) for found in _DEFINITION.findall(code)}


def _fenced_blocks(text: str) -> Iterator[str]:
    """The code blocks in Python or in no stated language. The last may have been cut off before its closing fence."""
    lines = iter(text.split("\n"))
    for line in lines:
        if opening := _FENCE.fullmatch(line):
            indent, body = opening["indent"], []
            closing = re.compile(rf"[ \t]{{0,{len(indent) + 3}}}{opening['marks']}")
            for inner in lines:
                if closing.match(inner):
                    break
                body.append(inner.removeprefix(indent))
            block = "\n".join(body).rstrip().removesuffix("```")
            if opening["language"].lower() in _PYTHON and block.strip():
                yield block


def _is_answer(code: str, names: Collection[str]) -> bool:
    """Whether this is more than an example of the answer's use or of its output."""
    if not names:
        return bool(re.search(r"\bprint\(|\bstdout\b", code))
    return any("".join(found) in names for found in _DEFINITION.findall(textwrap.dedent(code)))


def _with_what_it_needs(answer: str, earlier: list[str], names: Collection[str]) -> str:
    """The answer's block, after the earlier blocks that define the imports or helpers which it uses."""
    answer = textwrap.dedent(answer)
    for block in reversed(earlier[-_MOST_STEPS:]):
        used = {*names, *re.findall(r"(?<![\w.])(\w+)[(.]", answer)} - _defined_names(answer)
        declarations = "\n".join(re.findall(r"^(?:def|class|import|from) .*", block, re.MULTILINE))
        if used & _defined_names(declarations):
            answer = f"{block}\n\n{answer}"
    return answer


def _without_prose(text: str) -> Iterator[str]:
    """The text, and versions of it without the sentences before and after its code."""
    if re.match(r" (?:def|import|from|class) ", text):  # as a base model goes on after "Answer:"
        text = text[1:]
    first = CODE_START.search(text)
    for rest in (text, text[first.start() :]) if first else (text,):
        yield rest
        if prose := _AFTER_CODE.search(rest):
            yield rest[: prose.start()]
