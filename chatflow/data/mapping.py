"""Applies `data.columns` and `data.template` to a row."""

import re
from typing import Any

from chatflow.config.schema import ReadingConfig
from chatflow.data.formats import STARTS
from chatflow.data.values import BadRow, DataRow, shown
from chatflow.records.errors import Refused, suggest

# Only a name in braces is a field, so that \boxed{} and JSON need no escaping.
FIELD = re.compile(r"\{\{([^\W\d][\w. -]*)\}\}|\{([^\W\d][\w. -]*)\}")


class ColumnMapping:
    """One source's `columns` and `template`. It is false if the source has neither."""

    def __init__(self, source: ReadingConfig) -> None:
        self.columns, self._template = source.columns or {}, source.template
        self._not_yet_found = {name for name, old in self.columns.items() if not old}
        """The columns to remove that no row has had under their exact names."""
        self._removed_for: dict[str, str] = {}
        """The columns that were removed for such a name in another letter case, each with that name."""
        template = self._template or ()
        self._texts = [template] if isinstance(template, str) else [v for m in template for v in m.values()]
        self.fields = [match[2].lower() for text in self._texts for match in FIELD.finditer(text) if match[2]]
        """The lower-case names that the template has in braces."""
        self._named = [*(name.lower() for name in self.columns.values() if name), *self.fields]
        self.used = {each for name in self._named for each in (name, name.partition(".")[0])}
        """The lower-case names of the columns that the two settings take values from."""

    def __bool__(self) -> bool:
        return bool(self.columns or self._template)

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        """The lower-case names of the columns that a prompt can come from, the likeliest first."""
        return tuple(dict.fromkeys((*self._named, *STARTS, "instruction")))

    def check_template(self) -> str | None:
        """Refuses a template that was written for `str.format`, and returns a warning for another without fields."""
        if not self._texts or self.fields:
            return None
        problem = "data.template names no column, so every row gets the same prompt"
        if any("{}" in text for text in self._texts):
            raise Refused(f"{problem}; write the column's name between the braces of {{}}, as in {{input}}")
        return f"{problem}; name a column in braces, as in {{question}}"

    def apply(self, row: DataRow, *, removes_any_case: bool = True) -> DataRow:
        """The first release removed a column only under its exact name, and so reads without `removes_any_case`."""
        if self.columns:
            made = {new: _lookup(row, old, "columns") for new, old in self.columns.items() if old}
            if removes_any_case and (self._not_yet_found or self._removed_for):
                row = self._without_other_cases(row)
            row = {name: value for name, value in row.items() if name not in self.columns} | made
        if "prompt_index" in row:
            raise BadRow(
                'the column "prompt_index" would hide the row\'s own number; rename it with '
                "data.columns: {source_index: prompt_index, prompt_index: null}"
            )
        if isinstance(self._template, str):
            row["prompt"] = _fill(self._template, row)
        elif self._template:
            row["prompt"] = [{k: _fill(v, row) for k, v in message.items()} for message in self._template]
        return row

    def _without_other_cases(self, row: DataRow) -> DataRow:
        """Removes columns in any letter case until a row has the exact name. Later rows may merely lack that column."""
        for other, name in self._removed_for.items():
            if other in row and name in row:
                raise BadRow(
                    f'this row has both "{name}" and "{other}", and data.columns took "{other}" in earlier rows for '
                    f'the "{name}" that it removes; rename one of the two, or give the first row a "{name}"'
                )
        self._not_yet_found -= row.keys()
        wanted = {name.strip().lower(): name for name in self._not_yet_found}
        found = {other: wanted[low] for other in row if (low := other.strip().lower()) in wanted}
        self._removed_for |= found
        return {name: value for name, value in row.items() if name not in self._removed_for}


def _lookup(row: DataRow, name: str, setting: str) -> Any:
    """The value of the column `name`, in any letter case. A name with dots reaches a field inside a column."""
    if name in row:
        return row[name]
    keys = {key.strip().lower(): key for key in row if isinstance(key, str)}
    if name.lower() in keys:
        return row[keys[name.lower()]]
    outer, dot, inner = name.partition(".")
    if dot and outer.lower() in keys:
        value = row[keys[outer.lower()]]
        if value is None or isinstance(value, dict):
            return None if value is None else _lookup(value, inner, setting)
    literal = f" (for the text itself, write {{{{{name}}}}})" if setting == "template" else ""
    raise BadRow(f'data.{setting} names "{name}"{literal}, which this row lacks; {suggest(name, keys.values())}')


def _fill(template: str, row: DataRow) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[1]:
            return f"{{{match[1]}}}"
        value = _lookup(row, match[2], "template")
        if value is None or isinstance(value, list | dict):
            raise BadRow(f'data.template needs text in "{match[2]}", but it is {shown(value)}')
        return str(value)

    return FIELD.sub(replace, template)
