"""A stored run resumes only while the digest of its code stays the same, so the digest's rules are a format."""

import pytest

import chatflow as cf
from chatflow.compiler.flows import find_flow
from chatflow.compiler.preflight import preflight
from chatflow.config.load import load_config
from chatflow.job.code_digest import file_digest
from chatflow.job.fingerprint import identify
from scripts.harness.runs import write_rows

PROJECT = {
    "flow.py": '"""Usage:\nimport quoted\n"""\nimport first as alias, second\nfrom package.module import name\n'
    "def flow():\n    from lazy import value\n",
    "first.py": "import indirect\n",
    "second.py": "import flow\n",
    "indirect.py": "A = 1\n",
    "lazy.py": "value = 2\n",
    "alias.py": "B = 3\n",
    "quoted.py": "C = 4\n",
    "package/__init__.py": "D = 5\n",
    "package/module.py": "from .sibling import name\n",
    "package/sibling.py": "name = 6\n",
    "unused.py": "E = 7\n",
}


def digest(folder, **changes):
    (folder / "package").mkdir(exist_ok=True)
    for name, source in (PROJECT | {f"{stem}.py": source for stem, source in changes.items()}).items():
        (folder / name).write_text(source)
    return file_digest(folder / "flow.py")


def test_the_digest_is_the_one_that_released_runs_have_stored(tmp_path):
    assert digest(tmp_path) == "babdef8de609"


@pytest.mark.parametrize("neighbour", ["first", "indirect", "lazy", "package/module"])
def test_a_change_to_an_imported_neighbour_changes_the_digest(tmp_path, neighbour):
    assert digest(tmp_path, **{neighbour: "CHANGED = True"}) != digest(tmp_path)


def test_comments_layout_and_files_that_are_not_imported_do_not_count(tmp_path):
    assert digest(tmp_path, indirect="# why\nA = (\n  1\n)", unused="E = 8") == digest(tmp_path)


@pytest.mark.parametrize(
    ("flow", "stored"), [("grpo", "e1a725e98c9d"), ("ppo", "bc192748fca9"), ("reward_model", "70fcfe57b130")]
)
def test_a_built_in_flow_passed_as_a_function_has_the_digest_that_released_runs_have_stored(
    shelf, tmp_path, flow, stored
):
    config = shelf.ppo(tmp_path / "run", compute_flow=None, data={"prompts_per_step": 1})
    if flow == "reward_model":
        pair = {"prompt": "a", "chosen": "b", "rejected": "c", "margin": 1}
        config["data"]["train"] = write_rows(tmp_path / "pairs.jsonl", [pair])
        config["models"] = {"reward": shelf.policy(lr=1) | {"role": "reward"}}
    job = preflight(load_config(config), find_flow(flow))
    assert identify(job)["compute_flow"] == f"a function with code {stored}"


@cf.op(scope="row")
def formatted(prompt, write):
    return write(prompt)


def test_a_flow_may_pass_a_method_that_belongs_to_no_module(shelf, tmp_path):
    def flow(models, batch):
        formatted(batch.prompt, "Q: {}".format)
        find_flow("grpo")(models, batch)

    job = preflight(load_config(shelf.grpo(tmp_path / "run", compute_flow=None, params=None)), flow)
    assert identify(job)["compute_flow"].startswith("a function with code ")
