"""In the table of limits, a figure is a link to a source file, and the link's title is the constant that holds it."""

import importlib
import re

from tests.test_docs import text_of

PAGE = text_of("docs/config.md#limits")
FIGURE = re.compile(r'\[([\d,]+)(?: (\w+))?\]\(\.\./([\w/]+)\.py "(\w+)"\)')
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def test_each_figure_is_the_value_of_its_constant():
    figures = FIGURE.findall(PAGE)
    stated = [(name, int(digits.replace(",", "")) * UNITS[unit]) for digits, unit, _, name in figures]
    actual = [(name, getattr(importlib.import_module(file.replace("/", ".")), name)) for *_, file, name in figures]
    assert figures and stated == actual


def test_no_figure_lacks_its_constant():
    rows = [line.split("|") for line in PAGE.splitlines() if line.startswith("| ")]
    assert rows and [cells for cells in rows if re.search(r"\d", FIGURE.sub("", cells[3]))] == []
