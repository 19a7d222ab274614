"""The program that runs a completion and its tests, inside the sandbox.

An exit status proves nothing, since the solution can choose it. So the harness writes a random token once the last
test has passed. The token is only in this process's memory while the solution runs.
"""

import marshal
import sys
from builtins import compile, exec  # bound here, so that a solution which replaces them changes nothing
from os import _exit, dup, unlink, write

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any

JOB_FILE = "job"
STARTED, FAILED = "[started]\n", "\n[failed] "
_SOLUTION, _TESTS = "solution.py", "tests.py"
_CONTAINERS = (list, tuple, set, frozenset)


class _TestsEnded(BaseException):
    """The tests have called `exit` to say that they passed."""


def main() -> None:
    with open(JOB_FILE, "rb") as file:
        job = marshal.loads(file.read())
    unlink(JOB_FILE)
    verdict = dup(2)
    write(verdict, STARTED.encode())
    try:
        namespace = _run_solution(job)
        if not job["tests"]:
            return  # a program on standard streams, which ends as it would on its own
        _run_tests(job, namespace)
    except BaseException as error:
        if isinstance(error, SystemExit) and not job["tests"]:
            raise
        write(verdict, (FAILED + _describe(error, job["written"])).encode(errors="replace"))
        _exit(1)
    write(verdict, job["token"].encode())
    _exit(0)  # without waiting for threads that the solution has left


def _run_solution(job: "dict[str, Any]") -> "dict[str, Any]":
    """Beside tests it runs as a module, so that what it has under `if __name__ == "__main__"` is left out."""
    module = type(sys)("solution" if job["tests"] else "__main__")
    sys.modules["solution"] = sys.modules["__main__"] = module
    module.__file__, namespace = _SOLUTION, vars(module)
    source, code, continues_prompt = _first_that_compiles(job["readings"], job["prompt_code"])
    with open(_SOLUTION, "w", errors="replace") as file:
        file.write(source)
    if "random" in source + job["tests"]:
        __import__("random").seed(0)  # so that a reward repeats
    exec(job["imports"], namespace)
    if job["prompt_code"] and not continues_prompt:  # its imports and helpers still count, but not its entry point
        exec(_first_that_compiles([job["prompt_code"], job["prompt_code"] + "\n    pass"], "")[1], namespace)
        namespace.pop(job["entry_point"], None)
    exec(code, namespace)
    return namespace


def _first_that_compiles(readings: list[str], prompt_code: str) -> "tuple[str, CodeType, bool]":
    """Its source and code, and whether it continues the prompt, as the body of a function does."""
    errors = []
    for reading in readings:
        whole = prompt_code.rstrip("\n") + "\n" + reading
        for source in (reading, *((whole, prompt_code + reading) if prompt_code else ())):
            try:
                return source, compile(source, _SOLUTION, "exec"), source is not reading
            except (SyntaxError, ValueError) as error:
                errors.append(error)
    raise errors[-1]


def _run_tests(job: "dict[str, Any]", namespace: "dict[str, Any]") -> None:
    """Raises the first failure."""
    namespace |= {"__name__": "__main__", "__end_tests__": _end_tests, "__genuine__": _genuine, "__matches__": _matches}
    try:  # noqa: SIM105 (importing contextlib would slow every start)
        exec(compile(job["tests"], _TESTS, "exec"), namespace)
    except _TestsEnded:
        pass
    for name, is_class in job["to_run"]:
        if not is_class:
            _run_function(namespace[name], job["entry_point"], namespace)
        elif hasattr(namespace[name], "assertEqual"):
            _run_test_case(namespace[name])
        else:
            for method in (each for each in dir(namespace[name]) if each.startswith("test")):
                instance = namespace[name]()
                if set_up := getattr(instance, "setup_method", None):
                    set_up(*[getattr(instance, method)][: set_up.__code__.co_argcount - 1])
                _run_function(getattr(instance, method), job["entry_point"], namespace)


def _run_function(function: "Any", entry_point: str | None, namespace: "dict[str, Any]") -> None:
    marks = getattr(function, "pytestmark", [])
    if any(mark.name in ("skip", "xfail") or (mark.name == "skipif" and mark.args[0]) for mark in marks):
        return
    calls: list[dict[str, Any]] = [{}]
    if entry_point and "candidate" in function.__code__.co_varnames[: function.__code__.co_argcount]:
        calls = [{"candidate": eval(entry_point, namespace)}]
    for mark in (each for each in marks if each.name == "parametrize"):
        calls = [call | more for more in _parameters(*mark.args[:2]) for call in calls]
    for arguments in calls:
        if hasattr(result := function(**arguments), "__await__"):
            __import__("asyncio").run(result)


def _parameters(names: "Any", cases: "Any") -> "Iterator[dict[str, Any]]":
    names = names.replace(",", " ").split() if isinstance(names, str) else names
    for case in cases:
        values = case.values if hasattr(case, "marks") else [case] if len(names) == 1 else case
        yield dict(zip(names, values, strict=True))


def _run_test_case(kind: "Any") -> None:
    import unittest

    tests = list(unittest.defaultTestLoader.loadTestsFromTestCase(kind))
    methods = {test: getattr(kind, test.id().rpartition(".")[2]) for test in tests if isinstance(test, kind)}
    result = unittest.TestSuite(tests).run(unittest.TestResult())
    # A solution could raise SkipTest, so only a decorator may skip a test.
    skipped = [each for each in result.skipped if not hasattr(methods.get(each[0]), "__unittest_skip__")]
    for test, text in (*result.errors, *result.failures, *(() if hasattr(kind, "__unittest_skip_why__") else skipped)):
        raise AssertionError(f"{test.id().partition('.')[2]}: {(text.strip().splitlines() or ['skipped'])[-1]}")


def _end_tests(status: object = None) -> None:
    raise AssertionError(f"the tests exited with {status!r}") if status else _TestsEnded


def _genuine(value: "Any", depth: int = 3) -> "Any":
    """`value`, unless it or one of its first items claims to equal anything, which would pass every assertion."""
    if type(value) in (*_CONTAINERS, dict):
        for _, item in zip(range(20 if depth else 0), value.values() if type(value) is dict else value, strict=False):
            _genuine(item, depth - 1)
    elif getattr(getattr(type(value).__eq__, "__code__", None), "co_filename", None) == _SOLUTION:
        try:
            equals_anything = bool(value == object())
        except Exception:  # as when it reads the other's attributes
            equals_anything = False
        if equals_anything:
            raise AssertionError("the solution returned an object that equals anything")
    return value


def _matches(result: "Any", expected: "Any") -> bool:
    """For cases in JSON, which has no tuples. Some datasets put each expected value in a list of one."""

    def plain(value: "Any") -> "Any":
        return [plain(item) for item in value] if isinstance(value, list | tuple) else _genuine(value)

    return bool(expected in (plain(result), [plain(result)]))


def _describe(error: BaseException, tests: str) -> str:
    frames, line = error.__traceback__, ""
    while frames:
        if frames.tb_frame.f_code.co_filename == _TESTS:
            line = tests.split("\n")[frames.tb_lineno - 1].strip()
        frames = frames.tb_next
    what = "it exited before the tests had ended" if isinstance(error, SystemExit) else type(error).__name__
    text = "" if isinstance(error, SystemExit) else str(error)[:300]
    return what + (f": {text}" if text else "") + (f", in: {line[:300]}" if line else "")


if __name__ == "__main__":
    main()
