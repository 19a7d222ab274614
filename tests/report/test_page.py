import json
import random
import re
import shutil
from pathlib import Path

import pytest

import chatflow as cf
from chatflow.cli.main import main
from chatflow.storage.folder import Folder
from scripts.harness.runs import metrics, samples
from tests.browser import CHROMIUM, chromium
from tests.folders import task, write_run

STORED = Path(__file__).parents[1] / "released/format-1/run"
MARKUP = '</script><!--<script>window.ran = 1</script><img src="x.png" onerror="window.ran = 1"> &amp; $data `x`'


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(scope="module")
def run(shelf, tmp_path_factory):
    """A real run, which also reports on itself while its third step is under way."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "reports.py").write_text(
        "from chatflow.cli.main import main\n"
        "def reports(completions, trainer_state):\n"
        "    if trainer_state.global_step == 2:\n"
        f"        assert main(['report', '{folder}/ppo', '-o', '{folder}/early.html']) == 0\n"
        "    return [0.25] * len(completions)"
    )
    reward = {"functions": [shelf.letters, f"{folder}/reports.py:reports"]}
    cf.run(shelf.ppo(folder / "ppo", steps=4, data={"eval": shelf.prompts}, models={"reward": reward}), local=True)
    return folder / "ppo"


def report(*runs):
    assert main(["report", *map(str, runs)]) == 0
    return runs[0] / "report.html"


def data_of(html):
    return json.loads(re.search(r'id="data">(.*?)</script>', html)[1])


def test_the_page_shows_a_run_and_loads_nothing(tab, run):
    tab.open(page := report(run))
    assert tab.each("header span") == ["ppo · finished after step 4"]
    charts = dict(tab.each(".chart", "[e.dataset.key, e.querySelector('output').textContent]"))
    for key in ("reward", "eval/reward", "kl", "actor/loss", "critic/loss", "actor/completion_length"):
        assert float(charts[key]) == pytest.approx(metrics(run)[-1][key], rel=6e-3)  # three digits are shown
    ((x, y),) = tab.each("[data-key=reward] circle:nth-of-type(2)", "(b => [b.x, b.y])(e.getBoundingClientRect())")
    tab.send("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
    step, value = tab.each("[data-key=reward] output span")
    assert step == "step 2" and float(value) == pytest.approx(metrics(run)[2]["reward"], rel=6e-3)
    assert tab.each("#bottlenecks b")[0].startswith("The run is limited by")

    times = dict(tab.each(".flow g", "[e.children[1].textContent, e.children[2].textContent]"))
    number, unit = times["actor.train"].split()
    mean = sum(row["time/actor.train"] for row in metrics(run)[1:]) / 4
    assert len(times) == 10 and 0 < float(number) / {"ms": 1000, "s": 1}[unit] <= mean * 1.01  # less its queueing
    assert tab.each("#timeline .device") == ["main:0", "ops-0"]
    tab.enter("#step-count", 1)
    tab.enter("#first-step", 2)
    assert any(title.startswith("actor.train, step 2:") for title in tab.each("#timeline .critical title"))

    tab.enter("#step", 2)
    tab.enter("#order", "low")
    expected = sorted(samples(run, 2), key=lambda row: row["reward"])
    assert tab.each(".prompt") == [row["prompt"] for row in expected]
    parts = dict(text.split() for text in tab.each(".sample:first-child .part"))
    assert {name: float(value) for name, value in parts.items()} == pytest.approx(expected[0]["reward_parts"], rel=6e-3)
    tab.enter("#least", (expected[1]["reward"] + expected[2]["reward"]) / 2)
    assert tab.each(".prompt") == [row["prompt"] for row in expected[2:]]

    tab.each("#curves details", "e.dispatchEvent(new Event('toggle'))")
    assert "actor/grad_norm" in tab.each(".chart", "e.dataset.key")
    assert tab.problems() == []
    requested = {event["request"]["url"] for event in tab.seen("Network.requestWillBeSent")}
    assert requested - {"data:,"} == {page.as_uri()}


def test_a_run_in_progress_has_a_page(tab, run):
    tab.open(run.parent / "early.html")
    assert tab.each("header span") == ["ppo · not finished: at step 2 of 4"]
    assert tab.each("#step option") == ["2", "1", "all"] and tab.problems() == []


def test_runs_lie_over_each_other_with_one_of_format_1_and_one_without_a_step(tab, run, tmp_path):
    write_run(tmp_path / "new")
    tab.open(report(shutil.copytree(STORED, tmp_path / "stored"), run, tmp_path / "new"))
    assert tab.each("[data-key=reward] .curve", "e.points.length") == [1, 4]
    assert ["data.prompts_per_step", "2", "5", ""] in tab.each("#summary tr", "[...e.cells].map(c => c.textContent)")
    assert not tab.each(".flow") and "actor.train" in tab.each("#nodes td") and tab.each("#timeline .critical")
    assert tab.each(".trouble b")[0].startswith("Most completions are cut off")
    tab.each("nav :nth-child(2)", "e.click()")
    assert tab.each(".flow") and len(tab.each(".sample")) == 5
    tab.each("nav :nth-child(3)", "e.click()")
    assert not tab.each(".sample") and tab.problems() == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast_and_a_narrow_window_needs_no_sideways_scrolling(tab, run, scheme):
    def luminance(colour):
        channels = [((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in re.findall(r"\d+", colour)[:3]]
        return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2] + 0.05

    tab.open(report(run), scheme, width=400)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 400
    for ground in map(luminance, set(tab.each("body, .card", "getComputedStyle(e).backgroundColor"))):
        assert (ground > 0.5) == (scheme == "light")
        for ink in map(luminance, set(tab.each("b, p, h2, span", "getComputedStyle(e).color"))):
            assert max(ink, ground) / min(ink, ground) >= 4.5  # WCAG's level AA


def test_prompts_completions_and_names_stay_text(tab, tmp_path):
    chat = [{"role": "user", "content": MARKUP}]
    rows = [{"prompt": chat, "completion": f"{MARKUP}\x1b\u202e", "reward": None, "reward_parts": {MARKUP: 1}}]
    write_run(tmp_path / "<b>", [{f"{MARKUP}/loss": 1}], [task(1, MARKUP, "<i>:0", 0, 1)], samples=[rows])
    (tmp_path / "<b>/graph.json").write_text(json.dumps([{"name": MARKUP, "pool": None, "seat": MARKUP}]))
    tab.open(report(tmp_path / "<b>"))
    assert tab.each(".prompt") == [f"user: {MARKUP}"] and tab.each(".completion") == [rf"{MARKUP}\u001b\u202e"]
    assert tab.each("h1") == ["<b>"] and tab.each(".flow .name") == [MARKUP]
    assert tab.evaluate("[window.ran ?? 0, document.images.length, document.scripts.length]") == [0, 0, 2]
    assert tab.problems() == []


def test_a_long_run_gives_a_page_of_bounded_size_that_keeps_spikes_and_extremes(tab, tmp_path):
    draw, steps = random.Random(0), 5000
    rows = [{"reward": draw.random(), "kl": 99 if step == 1234 else 1} for step in range(steps)]
    devices = " ".join(f"main:{slot}" for slot in range(48))
    tasks = [task(1 + at // 4, f"op{at % 4}", devices, at, at + 1) for at in range(4 * steps)]
    texts = [{"prompt": "p", "completion": f"{'x' * 3000} the end", "reward": at * 37 % 100} for at in range(100)]
    run = write_run(tmp_path, rows, tasks, samples=[texts] * 45)
    assert len(run.tasks) < len(tasks) and len(run.tasks) % 4 == 0 and run.tasks[-1] == tasks[-1]
    page = report(tmp_path)
    assert page.stat().st_size < 4e6
    assert max(point[3] for point in data_of(page.read_text())["runs"][0]["curves"]["kl"]) == 99
    tab.open(page)
    assert tab.each("#timeline .device", "e.firstChild.data") == ["main:0 +47"]
    assert tab.each("#step option")[:: 40 - 1] == ["45", "1"]
    assert tab.each(".reward")[0] == "99" and tab.each(".completion")[0].endswith("x the end")
    tab.enter("#order", "low")
    assert tab.each(".reward")[0] == "0" and tab.problems() == []


def test_a_run_in_an_object_store_gets_its_page_there(run, s3_uri):
    store = Folder(s3_uri)
    for path in [*run.glob("*.*"), *run.glob("samples/*")]:
        if path.name != "report.html":
            store.write(str(path.relative_to(run)), path.read_bytes())
    assert main(["report", s3_uri]) == 0
    (stored,), (local,) = (
        data_of(html)["runs"] for html in (store.read("report.html").decode(), report(run).read_text())
    )
    assert "?" not in stored.pop("name") and local.pop("name") == "ppo" and stored == local


def test_no_text_of_a_config_reaches_the_page(tmp_path):
    for name in "ab":
        write_run(tmp_path / name, config={"models": {"actor": {"env": {"HF_TOKEN": f"secret-{name}"}}}})
    assert "secret" not in report(tmp_path / "a", tmp_path / "b").read_text()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "mine", "holds no run"),
        ("run.json", "[]", "or this is no run's folder"),
        ("run.json", '{"format": 99}', "upgrade chatflow"),
    ],
)
def test_a_folder_that_holds_no_run_of_this_release_is_refused(tmp_path, capsys, name, text, message):
    (tmp_path / name).write_text(text)
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.json", None, "run.json is missing"),
        ("run.json", '{"form', "run.json is damaged (not JSON)"),
        ("metrics.jsonl", '{"step": 1, "kl": 2}\n{"step": 2, "kl": "high"}\n', "metrics.jsonl, line 2: damaged (kl: "),
        ("metrics.jsonl", '{"kl": 1}\n{"step": 1, "kl": 2}\n', "the row has no step"),
        ("tasks.jsonl", '{"step": 1}\n', "tasks.jsonl, line 1: damaged (name: Field required)"),
        ("samples/step-000001.jsonl", "[1]\n", "step-000001.jsonl, line 1: damaged"),
        ("config.yaml", "steps: [", "config.yaml is damaged"),
        ("graph.json", '[{"name": "a", "pool": null, "seat": "", "reads": ["b"]}]', "graph.json is damaged"),
    ],
)
def test_what_is_damaged_is_named_and_left_out(tmp_path, capsys, name, text, message):
    write_run(tmp_path, [{"kl": 2}])
    (tmp_path / name).write_text(text) if text else (tmp_path / name).unlink()
    assert data_of(report(tmp_path).read_text())["runs"][0]["curves"] == {"kl": [[1, 2]]}
    assert message in capsys.readouterr().err


def test_a_row_that_is_being_written_is_left_out(tmp_path):
    write_run(tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "reward": 0.5}\n{"step": 2, "rew')
    assert data_of(report(tmp_path).read_text())["runs"][0]["curves"] == {"reward": [[1, 0.5]]}
