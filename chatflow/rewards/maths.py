"""The built-in `math` reward: whether a completion's final answer equals the reference, by math-verify."""

import functools
import re
import threading
from typing import Any

_SECONDS = 5  # for one parse or comparison: sympy can take for ever on 9^{9^{9^9}}
_MARKED_ANSWER = re.compile(r"####[ \t]*([-+$\\(.\d].*)\s*\Z")  # GSM8K's last line, and no Markdown heading


def math(solution_str: str, ground_truth: Any) -> float | None:
    """1 or 0, or None if the reference holds no answer. A list of references accepts any of them."""
    from math_verify import verify

    # math-verify limits time by a signal, and raises where it cannot set one.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    truths = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    references = [found for truth in truths if truth is not None and (found := _reference(str(truth), seconds))]
    if not references:
        return None
    marked = _MARKED_ANSWER.search(solution_str)
    answer = _bare(marked[1], seconds) if marked else _parse(solution_str, seconds)
    return float(any(verify(reference, answer, timeout_seconds=seconds) for reference in references))


@functools.lru_cache(maxsize=1024)
def _reference(text: str, seconds: int | None) -> list[Any]:
    marked = _MARKED_ANSWER.search(text)
    return _bare(marked[1] if marked else text, seconds)


def _bare(text: str, seconds: int | None) -> list[Any]:
    """An answer that stands alone is LaTeX without delimiters: as prose, 2\\sqrt{3} would be read as 2."""
    text = text.strip()
    prose = re.search(r"\$|\\boxed|\\\[|\\\(|(?<![\\{a-zA-Z])[a-zA-Z]{3,}", text)
    return _parse(text if prose else f"${text.removesuffix('.')}$", seconds)


def _parse(text: str, seconds: int | None) -> list[Any]:
    from math_verify import parse

    return list(parse(text, parsing_timeout=seconds))
