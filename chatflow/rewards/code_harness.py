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
_SOLUTION, _TESTS = "solution.py", "tests"  # each piece of the tests has its number after that
_CONTAINERS = (list, tuple, set, frozenset)
_SKIPS = ("skip", "skipif", "xfail")  # pytest's marks


class _TestsEnded(BaseException):
    """A piece of the tests has called `exit` to say that it passed."""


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
    """Runs the solution, and returns its namespace. With tests, its `if __name__ == "__main__"` does not run."""
    module = type(sys)("solution" if job["tests"] else "__main__")
    sys.modules["solution"] = sys.modules["__main__"] = module
    module.__file__, namespace = _SOLUTION, vars(module)
    source, code, continues_prompt = _first_that_compiles(job["candidates"], job["prompt_code"])
    with open(_SOLUTION, "w", errors="replace") as file:
        file.write(source)
    if any("random" in each for each in (source, *job["tests"])):
        __import__("random").seed(0)  # so that a reward repeats
    exec(job["imports"], namespace)
    if job["prompt_code"] and not continues_prompt:  # its imports and helpers still count, but not its entry point
        exec(_first_that_compiles([job["prompt_code"], job["prompt_code"] + "\n    pass"], "")[1], namespace)
        namespace.pop(job["entry_point"], None)
    exec(code, namespace)
    return namespace


def _first_that_compiles(candidates: list[str], prompt_code: str) -> "tuple[str, CodeType, bool]":
    """The first candidate that compiles: its source, its code, and whether it continues the prompt's code."""
    errors = []
    for candidate in candidates:
        whole = prompt_code.rstrip("\n") + "\n" + candidate
        for source in (candidate, *((whole, prompt_code + candidate) if prompt_code else ())):
            try:
                return source, compile(source, _SOLUTION, "exec"), source is not candidate
            except (SyntaxError, ValueError) as error:
                errors.append(error)
    raise errors[-1]


def _run_tests(job: "dict[str, Any]", namespace: "dict[str, Any]") -> None:
    """Runs all tests in the solution's namespace, and raises the first failure."""
    namespace |= {"__name__": "__main__", "__end_tests__": _end_tests, "__genuine__": _genuine, "__matches__": _matches}
    for number, source in enumerate(job["tests"]):
        try:  # noqa: SIM105 (importing contextlib would slow every start)
            exec(compile(source, f"{_TESTS}{number}", "exec"), namespace)
        except _TestsEnded:
            pass
    module = sys.modules["solution"]
    _call_hook(module, "setup_module", module)
    for name, is_class in job["to_run"]:
        test = namespace[name]
        if not is_class:
            for arguments in _calls(test, [], job["entry_point"], namespace):
                _run_function(test, arguments, module, "function")
        elif hasattr(test, "assertEqual"):
            _run_test_case(test)
        else:
            _run_class(test, job["entry_point"], namespace)


def _run_class(kind: "Any", entry_point: str | None, namespace: "dict[str, Any]") -> None:
    """Runs a test class as pytest does: in the order of the definitions, and each test on a new instance."""
    _call_hook(kind, "setup_class", kind)
    for name in dict.fromkeys(name for each in reversed(kind.__mro__) for name in vars(each)):
        if name.startswith("test") and callable(method := getattr(kind, name)):
            for arguments in _calls(method, getattr(kind, "pytestmark", []), entry_point, namespace):
                instance = kind()
                _run_function(getattr(instance, name), arguments, instance, "method")
    _call_hook(kind, "teardown_class", kind)


def _run_function(function: "Any", arguments: "dict[str, Any]", owner: object, level: str) -> None:
    _call_hook(owner, f"setup_{level}", function)
    if hasattr(result := function(**arguments), "__await__"):
        __import__("asyncio").run(result)
    _call_hook(owner, f"teardown_{level}", function)


def _call_hook(owner: object, name: str, argument: object) -> None:
    """Calls a hook of pytest's such as `setup_method`, if `owner` has it. A hook need not take the argument."""
    if hook := getattr(owner, name, None):
        hook(*[argument][: hook.__code__.co_argcount - hasattr(hook, "__self__")])


def _calls(
    function: "Any", outer_marks: "list[Any]", entry_point: str | None, namespace: "dict[str, Any]"
) -> "list[dict[str, Any]]":
    """The arguments of each of a test's runs."""
    marks = [*outer_marks, *getattr(function, "pytestmark", [])]
    calls: list[dict[str, Any]] = [] if _is_skipped(marks) else [{}]
    if entry_point and "candidate" in function.__code__.co_varnames[: function.__code__.co_argcount]:
        calls = [{"candidate": eval(entry_point, namespace)} for _ in calls]
    for mark in (each for each in marks if each.name == "parametrize"):
        calls = [call | more for more in _parameters(*mark.args[:2], **mark.kwargs) for call in calls]
    return calls


def _is_skipped(marks: "Any") -> bool:
    conditions = (mark.args or [mark.kwargs.get("condition", True)] for mark in marks if mark.name in _SKIPS)
    return any(condition for condition, *_ in conditions)


def _parameters(argnames: "Any", argvalues: "Any", **_: "Any") -> "Iterator[dict[str, Any]]":
    names = argnames.replace(",", " ").split() if isinstance(argnames, str) else argnames
    is_single = len(names) == 1 and isinstance(argnames, str)
    for case in argvalues:
        if not _is_skipped(getattr(case, "marks", ())):
            values = case.values if hasattr(case, "marks") else [case] if is_single else case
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
    """Whether a result equals a value from JSON, which has no tuples. Some datasets put that in a list of one."""

    def plain(value: "Any") -> "Any":
        return [plain(item) for item in value] if isinstance(value, list | tuple) else _genuine(value)

    return bool(expected in (plain(result), [plain(result)]))


def _describe(error: BaseException, tests: list[str]) -> str:
    frames, line = error.__traceback__, ""
    files = {f"{_TESTS}{number}": text for number, text in enumerate(tests)}
    while frames:
        if written := files.get(frames.tb_frame.f_code.co_filename):
            line = written.split("\n")[frames.tb_lineno - 1].strip()
        frames = frames.tb_next
    what = "it exited before the tests had ended" if isinstance(error, SystemExit) else type(error).__name__
    text = "" if isinstance(error, SystemExit) else str(error)[:300]
    return what + (f": {text}" if text else "") + (f", in: {line[:300]}" if line else "")


if __name__ == "__main__":
    main()
