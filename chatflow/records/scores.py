"""The range of a score, and how a value that is no score is quoted in a message."""

from typing import Any

LARGEST_SCORE = 3.4028234663852886e38
"""The largest float32. Batches hold scores in that type, so anything beyond it would become an infinity."""
WITHIN_RANGE = f"a finite number within ±{LARGEST_SCORE:.1e}"


def is_out_of_range(score: float) -> bool:
    """Whether `score` is an infinity, or would be one as a float32. NaN, which means unscored, is not."""
    return abs(score) > LARGEST_SCORE


def quoted(value: Any) -> str:
    """The start of `repr(value)`, or the value's type if it has no repr, as an integer of 5,000 digits has none."""
    try:
        return repr(value)[:80].encode(errors="backslashreplace").decode()
    except Exception:
        return f"a value of the type {type(value).__name__}"
