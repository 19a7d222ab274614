"""Checks before a run that the built-in rewards can score a dataset's rows, and yields warnings."""

from collections.abc import Iterator

from chatflow.data.dataset import Dataset
from chatflow.records.errors import Refused
from chatflow.rewards import maths
from chatflow.rewards.signatures import ground_truth

_ROWS_WITH_TESTS = 1000  # that are checked before a run


def unreadable_references(dataset: Dataset) -> Iterator[str]:
    problems = (
        (index, problem)
        for index, row in enumerate(dataset.scan(dataset.columns))
        if (problem := maths.reference_problem(ground_truth(row), parse=False))
    )
    if first := next(problems, None):
        count = 1 + sum(1 for _ in problems)
        total = f" It has trouble with {count:,} of {len(dataset):,} references." if count > 1 else ""
        yield f"{dataset.where(first[0])}: the math reward {first[1]}{total}"


def unusable_tests(dataset: Dataset, is_only_reward: bool) -> Iterator[str]:
    """Parsing tests takes a millisecond for each row, so only the first rows are read, up to one that has tests."""
    from chatflow.rewards.code_tests import TEST_COLUMNS, read_tests
    from chatflow.rewards.python_tests import BadTests

    problems: dict[int, str] = {}
    usable = without = 0
    for index, row in enumerate(dataset.scan(dataset.columns)):
        if index >= _ROWS_WITH_TESTS and (usable or len(problems) >= _ROWS_WITH_TESTS):
            break
        try:
            has_tests = read_tests(row) is not None
            usable, without = usable + has_tests, without + (not has_tests)
        except BadTests as error:
            problems[index] = f"{dataset.where(index)}: the code reward cannot score this row: {error}."
    read = usable + without + len(problems)
    none = (
        f"{dataset.where(0)}: the code reward finds no tests. Name their column one of {', '.join(TEST_COLUMNS[:4])}, "
        "or map it with data.columns: {tests: COLUMN}."
    )
    if not usable and (problems or is_only_reward):
        raise Refused(next(iter(problems.values()), none))
    if problems:
        yield f"{next(iter(problems.values()))} That holds for {len(problems):,} of the first {read:,} rows."
    if not usable:
        yield none
    elif without and is_only_reward:
        yield f"{without:,} of the first {read:,} rows have no tests, so the code reward leaves their samples unscored"
