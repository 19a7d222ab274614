import inspect
import io
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
import yaml

import chatflow as cf
from chatflow.cli.main import build_parser, main
from chatflow.compiler.flows import built_in_flows, find_flow
from chatflow.config.load import load_config
from chatflow.config.schema import Config
from scripts.harness.runs import merge, metrics, samples, write_rows
from scripts.harness.tiny import save_tiny_lm
from scripts.write_config_reference import PAGE, page, section_in

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def headings(text):
    """Each heading's place and level, and the anchor that GitHub makes of it."""
    prose = re.sub(r"```.*?```", lambda code: " " * len(code[0]), text, flags=re.DOTALL)
    found = re.finditer(r"^(#+) (.*)", prose, re.MULTILINE)
    return [(each.start(), len(each[1]), re.sub(r"[^\w -]", "", each[2].lower()).replace(" ", "-")) for each in found]


def text_of(name):
    """A page, or for `PAGE#ANCHOR` one section with those below it."""
    file, _, anchor = str(name).partition("#")
    text = (ROOT / file).read_text()
    if not anchor:
        return text
    ((start, level),) = [(place, level) for place, level, each in headings(text) if each == anchor]
    return text[start : next((place for place, other, _ in headings(text) if place > start and other <= level), None)]


def examples(name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", text_of(name), re.DOTALL)


def example(name, containing, language="python"):
    (found,) = [text for text in examples(name, language) if containing in text]
    return found


def commands_in(script):
    """The arguments of each `chatflow` command in a shell example."""
    found = re.findall(r"(?:^|-- )chatflow ([^|>\n]*)", script.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(command, comments=True) for command in found]


def commands(name):
    return commands_in("".join(examples(name, "sh")))


def every(find):
    return [pytest.param(each, id=f"{path.name}-{index}") for path in PAGES for index, each in enumerate(find(path))]


def configs(path):
    """A page's YAML examples that are configs, or parts of one."""
    return [text for text in examples(path, "yaml") if not Config.model_fields.keys().isdisjoint(yaml.safe_load(text))]


def test_the_config_reference_is_up_to_date():
    assert PAGE.read_text() == page(), "run scripts/write_config_reference.py"


@pytest.mark.parametrize(
    ("key", "listed", "accepted", "refused"),
    [
        ("data.long_prompts", "`error`, `drop` or `truncate`", ["error", "drop", "truncate"], ["cut", "null"]),
        ("data.shuffle", "`true` or `false`", ["true", "false"], ["2"]),
        ("sampling.top_p", "number > 0 and ≤ 1", ["0.01", "1"], ["0", "1.01"]),
        ("sampling.stop_ids", "[integer ≥ 0, …] or `null`", ["[0, 5]", "null"], ["[-1]", "5"]),
        ("checkpoint.every", "integer ≥ 1 or `null`", ["1", "null"], ["0", "1.5"]),
        ("debug.profile_steps", "integer ≥ 1, a list of those or `null`", ["1", "[1, 2]", "null"], ["0", "[0]"]),
        ("models.NAME.parallel.zero", "integer ≥ 0 and ≤ 3", ["0", "3"], ["-1", "4"]),
        ("models.NAME.micro_batch_tokens", "integer ≥ 1 or `auto`", ["1", "auto"], ["0", "all"]),
        ("models.NAME.devices", "[integer ≥ 0, integer ≥ 1] or `null`", ["[0, 1]", "null"], ["[0, 0]", "[1]"]),
        ("models.NAME.calls.NAME.engine", "`builtin` or `vllm`", ["builtin", "vllm"], ["other"]),
    ],
)
def test_the_config_reference_lists_the_values_that_a_config_accepts(key, listed, accepted, refused):
    section, _, name = key.rpartition(".")
    table = PAGE.read_text().partition(f"### `{section}`\n")[2].partition("\n#")[0]
    assert re.search(rf"^\| `{name}` \| .*? \| (.*?) \|", table, re.MULTILINE)[1] == listed

    def load(value):
        config = {"steps": 1, "output_dir": "run", "data": {"train": "a.jsonl"}, "models": {"NAME": {"role": "policy"}}}
        return load_config(config, [f"{key}={value}"], must_exist=False)

    for value in accepted:
        load(value)
    for value in refused:
        with pytest.raises(cf.Refused, match=name):
            load(value)


def anchors(path):
    return [anchor for *_, anchor in headings(path.read_text())]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_no_two_headings_of_a_page_have_one_anchor(path):
    assert sorted(anchors(path)) == sorted(set(anchors(path)))


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\((docs/.*?)\)", text_of("README.md#manual"))
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


def test_the_pages_that_the_code_names_exist():
    kinds = {"chatflow": "*.py", "scripts": "*.py", "configs": "*.yaml"}
    files = [ROOT / "Dockerfile", *(path for folder, kind in kinds.items() for path in (ROOT / folder).rglob(kind))]
    named = {name for path in files for name in re.findall(r"\bdocs/[\w-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    def resolves(link):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [
        link for link in re.findall(r"\]\((?!https?:)([^) ]+)[^)]*\)", path.read_text()) if not resolves(link)
    ] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_source_files_that_a_page_names_exist(path):
    text = re.sub(r"```python.*?```", "", path.read_text(), flags=re.DOTALL)  # an example may be a file to create
    named = re.findall(r"(?<![\w/])(?:chatflow|configs|scripts|tests)/[a-z0-9_/.-]+\.(?:py|sh|yaml)\b", text)
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_nothing_advises_installing_chatflow_by_name():
    """On PyPI, that name belongs to someone else's package."""
    advice = re.compile(r"""chatflow\[|\b(?:pip3?|pipx|uv) (?:install|add)\b[^\n`;&]*?[ "']chatflow(?![\w/-])""")
    for line in ('pip install "chatflow[math]"', "pip install -U chatflow", "uv add ray 'chatflow==0.1'"):
        assert advice.search(line)
    files = [path for folder in ("chatflow", "configs", "scripts") for path in (ROOT / folder).rglob("*")]
    texts = [path for path in files if path.suffix in (".py", ".yaml", ".sh", ".json", ".html", ".js")]
    assert [path for path in [*PAGES, ROOT / "Dockerfile", *texts] if advice.search(path.read_text())] == []


@pytest.mark.parametrize("name", ["README.md", "docs/flows.md"])
def test_the_example_flow_trains(shelf, tmp_path, name):
    (tmp_path / "flow.py").write_text(examples(name)[0])
    (tmp_path / "config.yaml").write_text(json.dumps(shelf.ppo(tmp_path / "run", compute_flow="flow.py:compute_flow")))
    assert all(row["actor/grad_norm"] > 0 for row in cf.run(tmp_path / "config.yaml", local=True))


def test_the_first_project_runs_as_printed(shelf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = "docs/first-run.md#your-own-data-and-reward"
    for name, language in {"chats.jsonl": "json", "rewards.py": "python", "config.yaml": "yaml"}.items():
        (text,) = examples(section, language)
        (tmp_path / name).write_text(re.sub(r"HuggingFaceTB/[\w-]+", shelf.lm, text))
    assert [main(arguments) for arguments in commands(section)] == [0] * 4
    assert any(row["actor/grad_norm"] > 0 for row in metrics("runs/capitals"))
    assert (tmp_path / "runs/capitals/export/actor/config.json").exists()


def test_the_example_adapts_its_kl_coefficient_without_a_critic(shelf, tmp_path):
    (tmp_path / "flow.py").write_text(example("docs/flows.md", "adapt_kl"))
    config = shelf.grpo(tmp_path / "run", compute_flow=f"{tmp_path}/flow.py:compute_flow", params=None)
    rows = cf.run(config, local=True)
    error = min(max(rows[0]["kl"] / 6.0 - 1, -0.2), 0.2)
    assert abs(error) > 0.01
    assert [row["actor/kl_coef"] for row in rows] == pytest.approx([0.05, 0.05 * (1 + 0.1 * error)])


def test_the_example_runs_from_python(shelf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(json.dumps(shelf.grpo("run", steps=5)))
    exec(example("docs/runs.md", "rows = cf.run"), names := {})
    assert [row["step"] for row in names["rows"]] == [1, 2]


def test_the_example_role_keeps_a_running_mean(shelf, tmp_path):
    (tmp_path / "role.py").write_text(example("docs/flows.md", "class Baseline"))

    def flow(models, batch):
        cf.op(scope="batch")(lambda x: cf.log("centred", x))(models.baseline.centre(batch_score(batch.answer)))

    batch_score = cf.op(scope="row")(lambda answer: 1.0)
    baseline = {"role": f"{tmp_path}/role.py:Baseline", "params": {"rate": 0.5}}
    rows = cf.run(shelf.grpo(tmp_path / "run", params=None) | {"models": {"baseline": baseline}}, flow, local=True)
    assert [row["<lambda>/centred#2"] for row in rows] == [0.5, 0.25]


@pytest.mark.parametrize("text", every(configs))
def test_an_example_config_loads(tmp_path, text):
    example = yaml.safe_load(text)
    models = {name: {"role": "policy"} for name in example.get("models", {})}
    required = {"steps": 1, "output_dir": "run", "data": {"train": "a.jsonl"}, "models": models}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(merge(required, example)))
    assert load_config(tmp_path / "config.yaml", must_exist=False).model_fields_set >= example.keys()


@pytest.mark.parametrize("arguments", every(commands))
def test_an_example_command_is_understood(arguments):
    args, rest = build_parser().parse_known_args(arguments)
    for override in [*getattr(args, "overrides", ()), *rest]:
        assert is_key(override.partition("=")[0]), override


def is_key(dotted):
    section, parts = Config, iter(dotted.split("."))
    for part in parts:
        if section is None or part not in section.model_fields:
            return False
        annotation = section.model_fields[part].annotation
        section, between = section_in(annotation) or (None, "")
        if between == ".NAME" or getattr(annotation, "__origin__", None) is dict:
            next(parts, None)
    return True


@pytest.mark.parametrize("env", ["Guess", "Halving"])
def test_the_example_environments_run(shelf, tmp_path, env):
    flow = "".join(examples("docs/agents.md#writing-an-environment")[:2]).replace("env=Guess", f"env={env}")
    (tmp_path / "flow.py").write_text(flow)
    actor = {"path": save_tiny_lm(tmp_path / "lm", max_position_embeddings=2048)}
    changes = {"compute_flow": f"{tmp_path}/flow.py:compute_flow", "params": None, "episodes": {"max_turns": 2}}
    models = {"actor": actor, "ref": None, "reward": None}
    cf.run(shelf.grpo(tmp_path / "run", steps=1, models=models, **changes), local=True)
    rows = samples(tmp_path / "run")
    assert len(rows) == 32 and all(row["finish_reason"] != "error" for row in rows)
    assert min(row["env_reward"] for row in rows) == pytest.approx(-0.2 if env == "Guess" else 0.0)


def test_the_example_reward_function_scores(shelf, tmp_path):
    (tmp_path / "exact.py").write_text(example("docs/rewards.md", "def exact"))
    config = shelf.grpo(tmp_path / "first", steps=1, data={"shuffle": False})
    cf.run(config, local=True)
    answers = {row["prompt_index"]: row["completion"].strip() for row in samples(tmp_path / "first")}
    rows = [
        {"prompt": row["prompt"], "answer": answers[row["prompt_index"]]} for row in samples(tmp_path / "first")[::3]
    ]
    changes = {
        "output_dir": str(tmp_path / "second"),
        "data": {"train": write_rows(tmp_path / "rows.jsonl", rows)},
        "models": {"reward": {"functions": [f"{tmp_path}/exact.py:exact"]}},
    }
    cf.run(merge(config, changes), local=True)
    assert [row["reward"] for row in samples(tmp_path / "second") if row["sample_index"] == 2] == [1.0] * 4


@pytest.mark.needs("peft")
def test_the_example_loads_both_forms_of_a_lora_export(shelf, tmp_path, monkeypatch):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    monkeypatch.chdir(tmp_path)
    lora = yaml.safe_load(example("docs/models.md", "lora:", "yaml"))["models"]["actor"]["lora"]
    cf.run(shelf.grpo("runs/x", steps=1, models={"actor": {"lora": lora}}), local=True)
    names = {"AutoModelForCausalLM": AutoModelForCausalLM, "PeftModel": PeftModel, "path": shelf.lm}
    exec(example("docs/models.md", "PeftModel"), names)
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(names["merged"](ids).logits, names["adapted"](ids).logits)


def test_the_example_session_records_and_replays(shelf, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("continue\n"))
    (tmp_path / "config.yaml").write_text(json.dumps(shelf.grpo("elsewhere")))
    run, *replays = commands_in(example("docs/troubleshooting.md", "debug.record", "sh"))
    assert [main(arguments) for arguments in [[*run, "--local"], *replays]] == [0] * 4
    assert capsys.readouterr().out.count("checkpoint of step 2, as the recorded call had") == 2


def test_the_config_for_a_user_of_trl_trains(shelf, tmp_path):
    for name in ("prompts.jsonl", "rewards.py"):
        (tmp_path / name).write_text((shelf.folder / name).read_text())
    (tmp_path / "config.yaml").write_text(configs("docs/migrating.md")[0])
    smaller = [f"models.actor.path={shelf.lm}", "steps=1", "sampling.max_new_tokens=8", f"output_dir={tmp_path}/run"]
    cf.run(tmp_path / "config.yaml", overrides=smaller, local=True)
    assert len(samples(tmp_path / "run")) == 32 and metrics(tmp_path / "run")[0]["actor/grad_norm"] > 0


def test_the_migration_tables_name_keys_that_exist():
    cells = re.findall(r"^\| `[^|]*\|([^|]*)\|[^|\n]*\|$", (ROOT / "docs/migrating.md").read_text(), re.MULTILINE)
    keys = set(re.findall(r"`(.*?)`", "".join(cells)))
    params = {f"params.{name}" for flow in built_in_flows() for name in inspect.signature(find_flow(flow)).parameters}
    assert len(keys) > 40
    assert [key for key in keys if not (key in params if key.startswith("params.") else is_key(key))] == []
