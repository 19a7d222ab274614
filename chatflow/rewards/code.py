"""The built-in `code` reward: whether a completion's program passes the row's tests, in the sandbox."""

import copy
import inspect
import marshal
import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from chatflow.records.errors import Refused, SandboxFailed, suggest
from chatflow.rewards import code_harness
from chatflow.rewards.code_blocks import candidate_programs
from chatflow.rewards.code_tests import read_tests
from chatflow.rewards.python_tests import BadTests, PythonTests
from chatflow.sandbox.launch import Result
from chatflow.sandbox.sandbox import Sandbox

_is_close = partial(math.isclose, rel_tol=1e-6, abs_tol=1e-6)  # for an expected number with a decimal point
_DECIMAL = re.compile(r"-?\d+\.\d+")


class CodeReward:
    """The reward function that scores 1 if all of a row's tests pass, and otherwise 0 with the reason.

    A row without usable tests gets None. `params` are a `Sandbox`'s settings, and `key` is the entry's place in the
    config.
    """

    def __init__(self, params: Mapping[str, Any], key: str) -> None:
        known = set(inspect.signature(Sandbox).parameters) - {"name"}
        if unknown := [name for name in params if name not in known]:
            raise Refused(f'{key}: the code reward has no param "{unknown[0]}"; {suggest(unknown[0], known)}')
        try:
            self._sandbox = Sandbox(**params)
        except Refused as error:
            raise Refused(f"{key}: {error}") from error.__cause__
        self._harness = Path(code_harness.__file__).read_text()

    def __call__(self, solution_str: str, **row: Any) -> dict[str, Any]:
        """Scores one completion. Raises `SandboxFailed` for a failure that is not the completion's fault."""
        try:
            tests = read_tests(row)
        except BadTests as error:
            return {"score": None, "reason": f"the row cannot be scored: {error}"}
        if tests is None:
            return {"score": None}
        failure = self._run_tests(solution_str, tests.python) if tests.python else None
        for number, (given, expected) in enumerate(tests.cases, 1):
            if failure := failure or self._run_case(solution_str, given, expected, number):
                break
        return {"score": 0.0, "reason": failure} if failure else {"score": 1.0}

    def _run_tests(self, completion: str, tests: PythonTests) -> str | None:
        """Why the completion fails the tests in Python, if it does."""
        token = secrets.token_hex(16)
        if not (result := self._run(self._sandbox, completion, tests, token=token)):
            return "it holds no code"
        if result.ok and token in result.stderr:
            return None
        return "it exited before the tests had ended" if result.ok else _failure(self._sandbox, result)

    def _run_case(self, completion: str, given: str, expected: str, number: int) -> str | None:
        """Why the completion fails a case on standard streams, if it does. The sandbox never sees `expected`."""
        sandbox = copy.copy(self._sandbox)
        sandbox.limits = replace(sandbox.limits, output_bytes=max(sandbox.limits.output_bytes, 5 * len(expected)))
        if not (result := self._run(sandbox, completion, PythonTests(), stdin=given.removesuffix("\n") + "\n")):
            return "it holds no code"
        if not result.ok:
            return f"case {number}: {_failure(sandbox, result)}"
        lines = (text.strip("\r\n").splitlines() for text in (result.stdout, expected))
        for printed, wanted in zip_longest(*lines, fillvalue=""):
            if not _is_same_line(printed, wanted):
                return f"case {number}: it printed {printed[:100]!r} in place of {wanted[:100]!r}"
        return None

    def _run(
        self, sandbox: Sandbox, completion: str, tests: PythonTests, stdin: str = "", token: str = ""
    ) -> Result | None:
        """Runs the harness on the completion's program. Returns None if the completion holds no code."""
        if not (found := candidate_programs(completion, tests.names)):
            return None
        job = {
            "candidates": found,
            "prompt_code": tests.prompt_code,
            "entry_point": tests.entry_point,
            "imports": tests.imports,
            "tests": tests.sources,
            "written": tests.written,
            "to_run": tests.to_run,
            "token": token,
        }
        result = sandbox.run(self._harness, stdin=stdin, files={code_harness.JOB_FILE: marshal.dumps(job)})
        if code_harness.STARTED not in result.stderr and result.limit != "output":
            ending = f"{sandbox.describe_ending(result)} {result.stderr[-300:]}".strip()
            raise SandboxFailed(f"before the completion ran, the sandbox's program {ending}")
        return result


def _failure(sandbox: Sandbox, result: Result) -> str:
    _, found, text = result.stderr.rpartition(code_harness.FAILED)
    if result.limit or not found:
        return f"it {sandbox.describe_ending(result)}"
    return re.sub(r" at 0x[0-9a-f]+", "", text[:1000])  # addresses differ between runs


def _is_same_line(printed: str, wanted: str) -> bool:
    if printed.rstrip() == wanted.rstrip():
        return True
    if not _DECIMAL.search(wanted):
        return False
    try:
        return all(
            one == other or (_DECIMAL.fullmatch(other) and _is_close(float(one), float(other)))
            for one, other in zip(printed.split(), wanted.split(), strict=True)
        )
    except ValueError:  # a word for a number, or more or fewer words
        return False
