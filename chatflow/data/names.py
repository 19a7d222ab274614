"""Gives a data column another name where its own has a meaning to chatflow."""

from collections.abc import Collection, Mapping
from typing import Any

FIELDS = frozenset(
    "tokens mask length prompt_ids completion_ids text raw_prompt raw_text sample_index "  # noqa: SIM905
    "logprobs finish_reason policy_version token_versions sampled_by env_reward env_transcript env_error".split()
)
"""The columns that `generate` and `encode` add to a row of the data."""
RESERVED = {"": "unnamed", "_epoch": "data_epoch"}
"""The names that a batch of prompts needs for itself, with what a column of that name is called instead."""
_PREFIX = "data_"


def free_names(columns: Collection[str], wanted: Mapping[str, str]) -> dict[str, str]:
    """The `wanted` new names of those that are among `columns`. One that is taken gets `data_` in front."""
    renames: dict[str, str] = {}
    for old, new in wanted.items():
        if old in columns:
            while new in columns:
                new = _PREFIX + new
            renames[old] = new
    return renames


def aside(columns: Collection[str], taken: Collection[str] = FIELDS) -> dict[str, str]:
    """The name `data_NAME` for each of `columns` whose own is `taken`."""
    return free_names(columns, {name: _PREFIX + name for name in columns if name in taken})


def set_aside(columns: Collection[str]) -> dict[str, str]:
    """The reverse of `aside`: where a sequence with these `columns` has the data's columns of the names in `FIELDS`."""
    found = {}
    for field in sorted(FIELDS):
        name = field
        while (name := _PREFIX + name) in columns:
            found[field] = name
    return found


def is_sequence(row: Mapping[str, Any]) -> bool:
    """Whether `generate` or `encode` made this row. Data may have columns of the same names, but holds no arrays."""
    return "sampled_by" in row and hasattr(row.get("tokens"), "dtype")
