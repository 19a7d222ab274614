"""In docs/limits.md, a figure is a link to a source file, and the link's title is the constant that holds it."""

import importlib
import re
from pathlib import Path

PAGE = (Path(__file__).parent.parent / "docs/limits.md").read_text()
FIGURE = re.compile(r'\[([\d,]+)(?: (\w+))?\]\(\.\./([\w/]+)\.py "(\w+)"\)')
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def test_each_figure_is_the_value_of_its_constant():
    figures = FIGURE.findall(PAGE)
    stated = [(name, int(digits.replace(",", "")) * UNITS[unit]) for digits, unit, _, name in figures]
    actual = [(name, getattr(importlib.import_module(file.replace("/", ".")), name)) for *_, file, name in figures]
    assert figures and stated == actual


def test_no_figure_lacks_its_constant():
    rows = [line.split("|") for line in PAGE.partition("\n## ")[0].splitlines() if line.startswith("| ")]
    assert rows and [cells for cells in rows if re.search(r"\d", FIGURE.sub("", cells[3]))] == []
