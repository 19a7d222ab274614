import json
import math
from pathlib import Path

import pytest

import chatflow as cf
from chatflow.config.schema import DataConfig, ModelConfig
from chatflow.data.dataset import read_dataset
from chatflow.rewards.code_tests import read_tests
from chatflow.rewards.functions import RewardFunctions
from chatflow.rewards.python_tests import BadTests
from chatflow.rewards.row_checks import unusable_tests
from chatflow.sandbox import sandbox
from scripts import write_code_tasks
from tests.rewards.rows import sampled

RIGHT, WRONG = "def add(a, b):\n    return a + b", "def add(a, b):\n    return 3"
ASSERTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n    assert candidate(2, 2) == 4"
UNITTEST = """
import unittest
class Adding(unittest.TestCase):
    def test_twos(self):
        self.assertEqual(add(2, 2), 4)
if __name__ == "__main__":
    unittest.main()
"""
PARAMETRIZED = """
import pytest
@pytest.mark.parametrize("a, total", [(1, 3), (2, 4)])
def test_add(a, total):
    assert add(a, 2) == total
"""
INHERITED = """
from unittest import TestCase, main
class Adding:
    def test_sum(self):
        self.assertEqual(add(self.a, 2), self.a + 2)
class One(Adding, TestCase):
    a = 1
class Two(One):
    a = 2
main()
"""
SET_UP = """
import pytest
steps = []
def setup_module(): steps.append("module")
def setup_function(function): steps.append(function.__name__)
def test_first(): assert steps == ["module", "test_first"]

@pytest.mark.parametrize(argnames=["a"], argvalues=[(1,), (2,), pytest.param(None, marks=pytest.mark.xfail)])
class TestAdd:
    test_data = [2]
    @classmethod
    def setup_class(cls): cls.used = []
    def setup_method(self): self.used.append(1)
    def teardown_method(self, method): self.used.clear()
    @pytest.mark.xfail(False, reason="only elsewhere")
    def test_sum(self, a): assert self.used == [1] and add(a, *self.test_data) == a + 2

if __name__ == "__main__":
    raise SystemExit(pytest.main([__file__]))
"""
HEADER = 'from operator import add as plus\n\n\ndef add(a, b):\n    """Adds."""\n'
PRINTS = "a, b = map(int, input().split())\nprint(a + b)"


def scores(texts, entry=None, others=(), **columns):
    config = ModelConfig(role="reward", functions=[{"function": "code"} | (entry or {}), *others])
    return RewardFunctions(config, "models.reward").score([sampled(0, text, **columns) for text in texts])


def fenced(code, language="python"):
    return f"```{language}\n{code}\n```"


@pytest.mark.parametrize(
    "columns",
    [
        {"tests": "\n".join(ASSERTS)},
        {
            "test_list": ["assert add(two, 2) == 4"],
            "test_setup_code": "two = math.isqrt(4)",
            "test_imports": ["import math"],
        },
        {"tests": ASSERTS[:1], "private_tests": ["add(2, 2) == 4"]},
        {"reward_model": {"ground_truth": json.dumps(ASSERTS)}},
        {"tests": str(ASSERTS)},
        {"tests": fenced("    " + ASSERTS[1])},
        {"test": CHECK, "entry_point": "add"},
        {"test": CHECK + "\nif __name__ == '__main__':\n    check(add)"},
        {"tests": ["from solution import add", *(f"def test():\n    {each}" for each in reversed(ASSERTS))]},
        {"tests": "class TestAdd:\n    async def test_twos(self):\n        assert add(2, 2) == 4"},
        {"tests": "import sys\nif add(2, 2) == 4:\n    sys.exit(0)\nsys.exit(1)"},
        {"tests": UNITTEST},
        {"tests": PARAMETRIZED},
        {"tests": INHERITED},
        {"tests": SET_UP},
        {"public_tests": f"import sys\n{ASSERTS[0]}\nsys.exit(0)", "private_tests": ASSERTS[1]},
        {"tests": [CHECK, CHECK.rpartition("\n")[0]], "entry_point": "add"},
        {"input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2], [2, 2]], "outputs": [3, [4]]})},
    ],
)
def test_each_form_of_tests_tells_right_from_wrong(columns):
    assert scores([RIGHT, WRONG], **columns).total == [1, 0]


@pytest.mark.parametrize(
    "columns",
    [
        {"tests": [{"input": "1 2", "output": "3"}, {"input": "2 2\n", "output": "4 \r\n\n"}]},
        {"input_output": json.dumps({"inputs": ["1 2", ["2 2"]], "outputs": ["3\n", ["4"]]})},
        {"public_tests": {"input": ["1 2", "2 2"], "output": ["3", "4.0000001"]}},
        {"inputs": ["2 2"], "outputs": ["4"]},
    ],
)
def test_each_form_of_standard_streams_tells_right_from_wrong(columns):
    assert scores([PRINTS, "print(3)"], **columns).total == [1, 0]


def test_a_program_on_standard_streams_runs_as_a_script():
    main = f"import sys, threading\ndef main(): exec({PRINTS!r})\nif __name__ == '__main__':\n"
    passing = [main + " main(); sys.exit(0)", main + " threading.Timer(0.01, main).start()"]
    passing += [f"{fenced(PRINTS)}\nIt prints:\n{fenced('4', '')}"]
    failing = ["import sys; sys.exit(0)", PRINTS + "\nprint(5)", PRINTS + "\n1 / 0"]
    assert scores(passing + failing, tests=[{"stdin": "2 2", "stdout": "4"}]).total == [1, 1, 1, 0, 0, 0]


def test_the_program_is_found_in_a_completion():
    passing = [
        f"<think>\n{fenced(WRONG)}\n</think>\n{RIGHT}",
        f"First:\n{fenced(WRONG)}\nNo:\n{fenced(RIGHT, 'py')}\nUse:\n{fenced('print(add(1, int(input())))')}",
        fenced("import operator") + "\nThen:\n" + fenced("def add(a, b):\n    return operator.add(a, b)", ""),
        "1. Write it:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        fenced(RIGHT) + "\nIn another file:\n" + fenced("from my_module import add"),
        f"```python {RIGHT}```",
        f"Sure: ```python\n{RIGHT}",
        f"{RIGHT}\n```\nThis adds. Run it so:\n{fenced('python add.py', 'sh')}",
        f"# Adding\nHere is the function:\n\n{RIGHT}\n\nIt adds two numbers.",
        f"<answer>\n{RIGHT}\n</answer>".replace("\n", "\r\n"),
        f"{RIGHT}\nif __name__ == '__main__':\n    print(add(int(input()), 1))",
    ]
    failing = [f"<think>\n{fenced(RIGHT)}", f"{fenced(RIGHT)}\nOr:\n{fenced(WRONG)}", "", "I cannot.", "\0\ud800"]
    assert scores(passing + failing, tests=ASSERTS).total == [1] * len(passing) + [0] * len(failing)


@pytest.mark.parametrize("prompt", [HEADER, [{"role": "user", "content": f"Complete it:\n\n{HEADER}\nBe brief."}]])
def test_a_completion_may_continue_the_prompts_code_or_use_it(prompt):
    helper = "def check(a, b):\n    return plus(a, b)\ndef add(a, b):\n    return check(a, b)"
    texts = ["    return plus(a, b)\n\ndef", fenced(helper), "    return 3\n", "pass"]
    assert scores(texts, prompt=prompt, test=CHECK, entry_point="add").total == [1, 1, 0, 0]


def test_the_prompts_own_code_is_no_answer():
    assert scores(["x = 1"], prompt=RIGHT, test=CHECK, entry_point="add").total == [0]


@pytest.mark.parametrize("tests", [ASSERTS, UNITTEST])
def test_ending_early_or_claiming_success_does_not_pass(tests):
    texts = [
        "import sys; sys.exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "def add(a, b): raise SystemExit",
        f"import atexit, os; atexit.register(os._exit, 0)\n{WRONG}",
        "import os\nfor stream in (1, 2, 3): os.write(stream, b'All tests passed\\nOK\\n1.0\\n')\nos._exit(0)",
        "import unittest\ndef add(a, b): raise unittest.SkipTest",
    ]
    found = scores(texts, tests=tests)
    assert found.total == [0] * len(texts)
    assert found.reasons_of(0) == {"code/reason": "it exited before the tests had ended"}


def test_an_object_that_equals_anything_does_not_pass():
    anything = "class Any:\n    def __eq__(self, other): return True\ndef pair(): return [Any(), Any()]"
    assert scores([anything, "def pair(): return [1, 2]"], tests="assert pair() == [1, 2]").total == [0, 1]


def test_the_codes_failure_scores_zero_with_its_reason():
    texts = [WRONG, "import time; time.sleep(20)", "x = b'x' * 200_000_000", "print('x' * 5000, flush=True)"]
    found = scores(texts, {"timeout": 0.3, "params": {"memory_mb": 64, "output_bytes": 1000}}, tests=ASSERTS)
    assert found.total == [0] * 4 and not found.failures
    assert [found.reasons["code/reason"][row] for row in range(4)] == [
        "AssertionError, in: assert add(2, 2) == 4",
        "it exceeded the limit on time (0.3 s)",
        "MemoryError",
        "it exceeded the limit on output (1,000 bytes)",
    ]


def length(solution_str):
    return len(solution_str)


def test_the_sandboxs_failure_leaves_the_whole_sample_unscored(monkeypatch):
    launch = sandbox.launch

    def failing(program, *rest):
        if b"return 3" in program.files.get("job", b""):
            raise cf.SandboxFailed("no more namespaces")
        return launch(program, *rest)

    monkeypatch.setattr(sandbox, "launch", failing)
    found = scores([RIGHT, WRONG], others=[f"{__file__}:length"], tests=ASSERTS)
    assert found.total[0] == 1 + len(RIGHT) and math.isnan(found.total[1])
    assert "no more namespaces" in found.failures[0]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("assert add(1,", "no Python"),
        ("print(add(1, 2))", "assert nothing"),
        ("print('go')\ndef helper():\n    assert add(1, 2) == 3", "assert nothing"),
        (CHECK, "entry_point"),
        ("import not_installed\nassert add(1, 2)", "import not_installed"),
        ("import scripts\nassert add(1, 2)", "import scripts"),  # which is on this process's path alone
        ("def test_add(tmp_path):\n    assert add(1, 2)", "fixtures"),
        ("class TestAdd:\n    def test_add(self, capsys):\n        assert add(1, 2)", "fixtures"),
        ("import pytest\n@pytest.fixture(autouse=True)\ndef ready(): pass\ndef test(): assert add(1, 2)", "fixtures"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 inputs and 1 outputs"),
        ([{"question": "1"}], "the keys question"),
        ([{"input": [[1]], "output": 1}], "fn_name"),
    ],
)
def test_tests_that_cannot_judge_are_named(tests, message):
    with pytest.raises(BadTests, match=message):
        read_tests({"tests": tests})


def test_tests_may_import_from_a_readable_folder(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "expected.py").write_text("four = 4")
    tests = f"import sys\nsys.path.append({str(tmp_path)!r})\nfrom expected import four\nassert add(2, 2) == four"
    assert scores([RIGHT, WRONG], {"params": {"readable": [str(tmp_path)]}}, tests=tests).total == [1, 0]


def test_a_row_without_usable_tests_is_unscored():
    for columns in ({"tests": []}, {"answer": "42"}, {"tests": "x = 1"}, {"tests": {"inputs": [], "outputs": []}}):
        assert math.isnan(scores([RIGHT], **columns).total[0])


def test_data_is_checked_before_the_run(tmp_path):
    def warnings(*tests):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        path.write_text("".join(json.dumps({"prompt": "p", "tests": each}) + "\n" for each in tests))
        return list(unusable_tests(read_dataset(DataConfig(train=str(path)), "train"), is_only_reward=True))

    assert warnings(ASSERTS[0]) == []
    bad, absent = warnings(ASSERTS[0], "assert (", None)
    assert "no Python" in bad and "1 of the first 3 rows have no tests" in absent
    with pytest.raises(cf.Refused, match="finds no tests"):
        warnings(None)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"params": {"memory": 1}}, "memory_mb"),
        ({"params": {"timeout": -1}}, "timeout"),
        ({"processes": 2}, "concurrency"),
    ],
)
def test_a_bad_entry_is_refused(entry, message):
    with pytest.raises(cf.Refused, match=rf"models\.reward\.functions\.0.*{message}"):
        scores([], entry)


def test_the_recipes_tasks_are_those_that_their_script_writes(tmp_path, monkeypatch):
    shipped = Path(write_code_tasks.FOLDER)
    monkeypatch.setattr(write_code_tasks, "FOLDER", tmp_path)
    write_code_tasks.main()
    assert all(
        (tmp_path / name).read_text() == (shipped / name).read_text() for name in ("train.jsonl", "held_out.jsonl")
    )


@pytest.mark.parametrize(("in_params", "count"), [({}, 0), ({"timeout": 2}, 0), ({"timeout": 3}, 1)])
def test_a_timeout_that_params_overrides_is_warned_of(in_params, count):
    config = ModelConfig(role="reward", functions=[{"function": "code", "timeout": 2, "params": in_params}])
    warnings = RewardFunctions(config, "models.reward").warnings
    assert ["timeout has no effect" in each for each in warnings] == [True] * count
