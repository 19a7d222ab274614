"""Writes the tasks of the `code` recipe to configs/code/. A language model wrote the templates below.

    python -m scripts.write_code_tasks

A task is a template with a constant. The held-out tasks have the same templates with other constants.
"""

import json
import random
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "configs" / "code"
CONSTANTS, HELD_OUT = range(2, 10), (4, 7)
# The function's header, what it returns in words, and the same in Python.
TEMPLATES = [
    ("add(n)", "n plus {k}", "n + {k}"),
    ("scale(n)", "n times {k}, plus one", "n * {k} + 1"),
    ("remainder(n)", "the remainder of n divided by {k}", "n % {k}"),
    ("is_multiple(n)", "whether n is a multiple of {k}", "n % {k} == 0"),
    ("at_most(n)", "the smaller of n and {k}", "min(n, {k})"),
    ("distance(n)", "the absolute difference between n and {k}", "abs(n - {k})"),
    ("start(text)", "the first {k} characters of text", "text[:{k}]"),
    ("end(text)", "the last {k} characters of text", "text[-{k}:]"),
    ("repeat(text)", "text repeated {k} times", "text * {k}"),
    ("is_long(text)", "whether text has more than {k} characters", "len(text) > {k}"),
    ("shout(text)", "the first {k} characters of text in upper case", "text[:{k}].upper()"),
    ("larger(numbers)", "a list of the numbers that are greater than {k}", "[x for x in numbers if x > {k}]"),
    ("multiply(numbers)", "a list of each number times {k}", "[x * {k} for x in numbers]"),
    ("count(numbers)", "how often {k} occurs in the list", "numbers.count({k})"),
    ("total(numbers)", "the sum of the first {k} numbers in the list", "sum(numbers[:{k}])"),
    ("smallest(numbers)", "a sorted list of the {k} smallest numbers", "sorted(numbers)[:{k}]"),
]


def inputs(argument: str, k: int, rng: random.Random) -> list:
    if argument == "n":
        return [k - 1, k, 3 * k, 5 * k + 1]
    if argument == "text":
        return ["".join(rng.choices("abcdefgh", k=length)) for length in (k, k + 1, k + 4)]
    return [rng.sample([*rng.choices(range(15), k=9), *[k] * copies], 9 + copies) for copies in (0, 1, 3)]


def task(header: str, words: str, expression: str, k: int) -> dict:
    name, argument = header.removesuffix(")").split("(")
    solution = f"def {header}:\n    return {expression.format(k=k)}"
    exec(solution, scope := {})
    values = inputs(argument, k, random.Random(f"{name}{k}"))
    return {
        "prompt": f"Write a Python function {header} that returns {words.format(k=k)}.",
        "tests": [f"assert {name}({value!r}) == {scope[name](value)!r}" for value in values],
    }


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for file, constants in (("train", [k for k in CONSTANTS if k not in HELD_OUT]), ("held_out", HELD_OUT)):
        rows = [task(*template, k) for k in constants for template in TEMPLATES]
        (FOLDER / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
