"""The page, as a browser shows it. The tests share one browser and a few runs."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest

import chatflow as cf
from chatflow import losses, ops
from chatflow.cli.main import main
from chatflow.storage.folder import Folder
from scripts.harness.runs import PROMPTS, metrics, samples, write_rows
from tests.browser import CHROMIUM, chromium
from tests.folders import agent_rows, data_of, mark_as_fork, report, task, write_held_out, write_run

STORED = Path(__file__).parents[1] / "released/format-1/run"
MARKUP = '</script><!--<script>window.ran = 1</script><img src="x.png" onerror="window.ran = 1"> &amp; $data `x`'
LONG_PROMPT = "\n".join([*(f"Line {number} of the story." for number in range(30)), "So who did it?"])
CELLS = "[...e.cells].map(cell => cell.textContent)"
LINES = "[...e.children].map(child => child.textContent)"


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
    few = write_rows(folder / "few.jsonl", [{"prompt": prompt} for prompt in PROMPTS[:3]])
    data = {"eval": [{"name": "all", "path": shelf.prompts}, {"name": "few", "path": few}]}
    changes = {"steps": 4, "data": data, "checkpoint": {"every": 3}, "models": {"reward": reward}}
    cf.run(shelf.ppo(folder / "ppo", **changes), local=True)
    report(folder / "ppo")
    return folder / "ppo"


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    """The page of a run of 60 steps, whose reward is null in steps 21 to 25 and after 40, and of a run of 4."""
    folder = tmp_path_factory.mktemp("unequal")
    for name, steps in (("long", 60), ("short", 4)):
        rewards = [None if 20 < step <= 25 or step > 40 else step / 100 for step in range(1, steps + 1)]
        rows = [{"reward": reward, "kl": step} for step, reward in enumerate(rewards, 1)]
        texts = [
            [
                {"prompt": "p", "completion": "a Zebra" if (step, at) == (3, 9) else name, "reward": at}
                for at in range(20)
            ]
            for step in range(1, steps + 1)
        ]
        tasks = [task(step, "actor.train", "main:0", step, step + 0.5) for step in range(1, steps + 1)]
        write_run(folder / name, rows, tasks, samples=texts)
    return report(folder / "long", folder / "short")


def readings(tab, key):
    return tab.each(f"[data-key='{key}'] .reading")


def tile(tab, key):
    (lines,) = tab.each(f"[data-metric='{key}']", LINES)
    return lines


def focused(tab, expression="e.id"):
    return tab.evaluate(f"(e => {expression})(document.activeElement)")


def test_the_page_shows_a_run_and_loads_nothing(tab, run):
    tab.open(page := run / "report.html")
    assert tab.each("#about") == ["ppo · finished after step 4"]
    charts = dict(tab.each(".chart", "[e.dataset.key, e.querySelector('output b').textContent]"))
    for key in ("reward", "eval/reward", "kl", "actor/loss", "critic/loss", "actor/completion_length"):
        assert float(charts[key]) == pytest.approx(metrics(run)[-1][key], rel=6e-3)  # three digits are shown
    tab.point("[data-key=reward] circle:nth-of-type(2)")
    value, step = readings(tab, "reward")[0].split(" ", 1)
    assert step == "at step 2" and float(value) == pytest.approx(metrics(run)[2]["reward"], rel=6e-3)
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
    assert tab.each("#about") == ["ppo · not finished: at step 2 of 4"]
    assert tile(tab, "reward")[2] == "at step 2" and tile(tab, "eval/reward")[2] == "at step 0"
    assert not tab.each("#lost-values")
    assert tab.each("#step option") == ["2", "1", "all"] and tab.problems() == []


def test_a_real_fork_is_compared_with_its_parent_by_the_rewards_in_their_metrics(tab, run, tmp_path):
    fork, page = tmp_path / "fork", tmp_path / "report.html"
    assert main(["fork", str(run), "--step", "3", f"output_dir={fork}", "models.actor.optimizer.lr=2", "--local"]) == 0
    assert main(["report", str(run), str(fork), "-o", str(page)]) == 0
    results = data_of(page.read_text())["comparison"]["results"]
    before, after = metrics(run)[-1], metrics(fork)[-1]
    gains = {name: after[f"eval/{name}/reward"] - before[f"eval/{name}/reward"] for name in ("all", "few")}
    assert {each["set"]: each["mean"] for each in results} == pytest.approx(gains, abs=1e-6) and gains["all"]
    tab.open(page)
    assert tab.each("#differences td:first-child") == ["models.actor.optimizer.lr", "output_dir"]
    tab.each("nav > :last-child", "e.click()")
    assert tab.each("#about") == [f"ppo · finished after step 4 · forked from {run} at step 3"]
    assert float(tile(tab, "eval/few/reward")[1]) == pytest.approx(after["eval/few/reward"], rel=6e-3)
    tab.enter("#source", "held-out few")
    assert sorted(tab.each(".sample .prompt")) == sorted(PROMPTS[:3]) and tab.problems() == []


def test_a_dpo_run_shows_its_losses_and_misses_no_reward(tab, shelf, tmp_path):
    pairs = write_rows(
        tmp_path / "pairs.jsonl", [{"prompt": text, "chosen": " a", "rejected": " b"} for text in PROMPTS[:4]]
    )
    changes = {"params": None, "data": {"train": pairs, "eval": pairs}, "models": {"reward": None}}
    rows = cf.run(shelf.grpo(tmp_path / "dpo", compute_flow="dpo", **changes), local=True)
    tab.open(report(tmp_path / "dpo"))
    for key, title in (("actor/loss", "Loss of actor"), ("eval/actor/loss", "Held-out loss of actor")):
        name, value, step, *_ = tile(tab, key)
        assert (name, step) == (title, "at step 2") and float(value) == pytest.approx(rows[-1][key], rel=6e-3)
    assert not tab.each("[data-key=reward], #lost-values, .sample") and tab.problems() == []


class Twice(cf.Env):
    def start(self, row):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        return (" Are you sure?", 0.0) if self.turns == 1 else (None, len(text))


def test_a_resumed_run_of_episodes_shows_every_turn_and_says_which_steps_were_timed(tab, shelf, tmp_path):
    def flow(models, batch):
        seqs = models.actor.generate(batch, n=2, env=Twice)
        models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(seqs.env_reward), old=seqs.logprobs)
        return {"reward": seqs.env_reward}

    changes = {"compute_flow": None, "params": None, "models": {"ref": None, "reward": None}}
    for steps in (2, 4):
        cf.run(shelf.grpo(tmp_path, steps=steps, sampling={"max_new_tokens": 2}, **changes), flow, local=True)
    tab.open(report(tmp_path))
    assert tab.each("[data-key=reward] .curve", "e.points.length") == [4]
    assert tab.each("#step option") == ["4", "3", "2", "1", "all"]
    assert tab.each("#timing h3")[0] == "The critical path of steps 3 to 4"
    assert "of the time in steps 3 to 4" in tab.each(".tiles p")
    first, second, third = tab.each(".sample:first-child .turn")
    assert first.startswith("assistant: ") and second == "user:  Are you sure?" and third.startswith("assistant: ")
    assert tab.each("[data-key='actor/turns'] output b") == ["2"] and tab.problems() == []


def test_runs_lie_over_each_other_with_one_of_format_1_and_one_without_a_step(tab, run, tmp_path):
    write_run(tmp_path / "new")
    tab.open(report(shutil.copytree(STORED, tmp_path / "stored"), run, tmp_path / "new"))
    assert tab.each("[data-key=reward] .curve", "e.points.length") == [1, 4]
    assert ["data.prompts_per_step", "2", "5", "not set"] in tab.each("#differences tr", CELLS)
    assert tab.each(".note")[0].startswith("stored has no held-out completions")
    assert not tab.each(".flow") and "actor.train" in tab.each("#nodes td") and tab.each("#timeline .critical")
    assert tab.each(".trouble b")[0].startswith("Most completions are cut off")
    tab.each("nav > :nth-child(2)", "e.click()")
    assert tab.each(".flow") and len(tab.each(".sample")) == 5
    tab.each("nav > :nth-child(3)", "e.click()")
    assert not tab.each(".sample") and tab.problems() == []


def test_a_value_is_shown_only_for_its_own_step(tab, unequal):
    tab.open(unequal)
    assert readings(tab, "kl") == ["long60 at step 60", "short4 at step 4"]
    tab.point("[data-key=kl] .curve", across=49 / 59)
    assert readings(tab, "kl") == ["long50 at step 50", "shortno value at step 50"]

    assert tile(tab, "reward")[1:3] == ["0.4", "at step 40, and no value since, up to step 60"]
    assert tab.each("#lost-values b") == ["reward has no value after step 40, although the run reached step 60."]
    assert tab.each("[data-key=reward] .curve", "e.points.length") == [20, 15, 4]  # no line crosses the gap
    tab.point("[data-key=reward] .curve", across=22 / 19)
    assert readings(tab, "reward")[0] == "longno value at step 23"


def test_a_search_says_where_it_looked_and_where_the_word_is(tab, unequal):
    tab.open(unequal)
    tab.enter("#words", "zebra")
    assert tab.each("#held > p") == ["The page holds 20 of the 20 samples of step 60. None of these matches."]
    assert tab.each("#elsewhere .row") == [
        "In other steps, 1 sample:step 3 (1)",
        "In short, training, 1 sample:step 3 (1)",
    ]
    tab.each("#elsewhere .row:last-child button", "e.click()")
    assert tab.each("h1") == ["short"] and tab.each(".completion") == ["a Zebra"] and focused(tab) == "step"
    tab.enter("#words", "okapi")
    assert tab.each("#elsewhere") == ["Nothing else in the page matches."]


def test_switching_runs_keeps_the_view_and_names_the_run_in_each_section(tab, unequal):
    tab.open(unequal)
    view = {"#step": "3", "#order": "low", "#least": "5", "#words": "p", "#step-count": "1", "#first-step": "1"}
    for control, value in view.items():
        tab.enter(control, value)
    tab.each("#run-of-samples", "e.focus()")
    tab.enter("#run-of-samples", 1)
    assert {control: tab.each(control, "e.value")[0] for control in view} == view
    assert tab.each("h2") == ["Comparison", "Summary of short", "Learning", "Time of short", "Samples of short"]
    assert tab.each(".reward")[:2] == ["5", "6"] and tab.each(".completion")[0] == "short"
    assert focused(tab) == "run-of-samples"

    tab.each("nav > :first-child", "e.click()")
    tab.enter("#step", 50)
    tab.each("nav > :last-child", "e.click()")
    assert not tab.each(".sample") and "no training samples of short at step 50" in tab.each("#held")[0]
    tab.each("nav > :first-child", "e.click()")
    assert tab.each("#step", "e.value") == ["50"] and tab.each(".sample") and tab.problems() == []


def test_the_keyboard_and_a_finger_reach_every_value(tab, unequal):
    tab.open(unequal)
    tab.each("#run-of-summary", "e.focus()")
    tab.press("Tab", "Tab", "Home", "ArrowRight")
    assert readings(tab, "kl") == ["long2 at step 2", "short2 at step 2"]
    tab.press("End", "PageDown")
    assert readings(tab, "kl")[0] == "long50 at step 50"
    tab.each("#first-step", "e.focus()")
    tab.press("Tab", "ArrowRight", "ArrowRight")
    assert tab.each("#task") == ["actor.train, step 57: 0.5 s on main:0, on the critical path"]
    tab.each("#more", "e.focus()")
    tab.press("Enter")
    assert len(tab.each(".sample")) == 20 and focused(tab, "e.querySelector('.rank').textContent") == "8th lowest of 20"

    tab.touch("[data-key=kl] [data-run='1'] circle:nth-of-type(3)")
    tab.touch("#timeline .critical")
    tab.settle()
    assert readings(tab, "kl") == ["long3 at step 3", "short3 at step 3"]
    assert tab.each("#task b") == ["actor.train, step 56: 0.5 s"]


def luminance(colour):
    channels = [((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in re.findall(r"\d+", colour)[:3]]
    return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2] + 0.05


@pytest.fixture(scope="module")
def nine(run, tmp_path_factory):
    """The page of nine runs. The first is real, and the second has a long prompt and awkward numbers."""
    folder = tmp_path_factory.mktemp("nine")
    rows = [{"reward": 0.5, "policy/lr": 1.2345e-6 - step * 1e-9, "tokens": -123456 - 999 * step} for step in range(12)]
    paths = [
        folder / f"an-ablation-with-a-name-that-is-longer-than-a-narrow-window-is-wide-{index}" for index in range(8)
    ]
    for index, path in enumerate(paths):
        write_run(path, rows, config={"seed": index}, samples=[[{"prompt": LONG_PROMPT, "completion": "x" * 200}]])
        write_held_out(path, "hard", 12, {LONG_PROMPT: index, "b": 0})
    assert main(["report", str(run), *map(str, paths), "-o", str(folder / "nine.html")]) == 0
    return folder / "nine.html"


@pytest.mark.parametrize(("scheme", "width"), [("light", 390), ("dark", 1200)])
def test_all_is_readable(tab, nine, scheme, width):
    tab.open(nine, scheme, width)
    tab.each("details", "e.open = true")
    tab.settle()
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    sizes = tab.each("body :not(script)", "parseFloat(getComputedStyle(e).fontSize) * (e.getScreenCTM?.()?.a ?? 1)")
    assert min(sizes) > 11.9
    edges = "[e, e.closest('svg')].map(each => each.getBoundingClientRect()).flatMap(box => [box.left, box.right])"
    assert all(start - 1 <= left and right <= end + 1 for left, right, start, end in tab.each(".plot text", edges))
    assert all(tab.each("h3, .reading, .prompt", "e.scrollWidth <= e.clientWidth + 1"))
    for key in ("policy/lr", "tokens"):
        labels = tab.each(f"[data-key='{key}'] [text-anchor=end]")
        assert len(set(labels)) == len(labels) > 1
    assert len(set(tab.each("[data-key=reward] .curve", "getComputedStyle(e).stroke"))) == 9
    for ground in map(luminance, set(tab.each("body, .card", "getComputedStyle(e).backgroundColor"))):
        assert (ground > 0.5) == (scheme == "light")
        for ink in map(luminance, set(tab.each("b, p, h2, span", "getComputedStyle(e).color"))):
            assert max(ink, ground) / min(ink, ground) >= 4.5  # WCAG's level AA
    tab.each("nav > :nth-child(2)", "e.click()")
    assert tab.each(".sample .prompt", "[e.textContent, e.scrollHeight <= e.clientHeight]") == [[LONG_PROMPT, True]]
    assert tab.evaluate("document.documentElement.scrollWidth") <= width and tab.problems() == []


def test_a_fork_is_compared_with_its_parent_on_each_set(tab, tmp_path, capsys):
    parent, fork = tmp_path / "parent", tmp_path / "fork"
    row = {"eval/hard/reward": 0.25, "eval/hard/reward_stderr": 0.04, "eval/hard/pass@4": 0.5}
    for path, gain in ((parent, 0), (fork, 1)):
        write_run(path, [row | {"eval/hard/samples": 120, "eval/hard/scored": 118}])
        write_held_out(path, "easy", 9, {f"easy {at}": (at + gain) % 2 for at in range(40)})
        write_held_out(path, "hard", 9, {f"hard {at}": [0, gain * at, gain * at] for at in range(40)})
    mark_as_fork(fork, "s3://me:hunter22@bucket/parent", 5)
    stopped = {"format": 1, "finished_step": 1, "stopped": {"step": 1, "reason": "it is solved", "steps": 9}}
    (parent / "run.json").write_text(json.dumps(stopped))
    tab.open(page := report(parent, fork))
    assert tab.each("#about") == ["ended early, after step 1: it is solved"]
    verdicts = tab.each(".verdict")
    assert verdicts[0].startswith("Within noise") and verdicts[1] == "Beyond noise: fork scores higher than parent."
    printed = capsys.readouterr().out
    assert all(text in printed for text in tab.each(".result h3, .verdict, .figures, .note"))
    assert "over prompts, not over training seeds" in tab.each(".note")[0]
    assert tab.each("[data-set=hard] .prompt") == [f"hard {at}" for at in range(39, 29, -1)]
    assert tab.each("[data-set=hard] .completion")[:2] == ["parent says 0", "fork says 39"]
    left, right = tab.each("[data-set=hard] .side", "e.getBoundingClientRect().toJSON()")[:2]
    assert left["top"] == right["top"] and left["right"] < right["left"]

    notes = ["at step 1", "standard error 0.04", "without 2 unscored samples"]
    assert tile(tab, "eval/hard/reward") == ["Held-out reward: hard", "0.25", *notes]
    assert tile(tab, "eval/hard/pass@4")[:2] == ["Held-out pass@4: hard", "0.5"]
    tab.enter("#source", "held-out hard")
    tab.each("nav > :last-child", "e.click()")
    assert tab.each(".sample .prompt")[0] == "hard 39" and tab.each(".sample .completion")[0] == "fork says 39"
    assert tab.each("#about")[0].endswith("forked from s3://bucket/parent at step 5")
    assert "hunter22" not in page.read_text() and tab.problems() == []


def test_an_episode_is_one_conversation_whose_branches_show_only_their_own_messages(tab, tmp_path):
    write_run(tmp_path, [{"reward": 1}], samples=[[*agent_rows(8, 0, 1.0), *agent_rows(8, 1, 0.0, 30)]])
    tab.open(report(tmp_path))
    assert tab.each(".rank") == ["highest of 2", "lowest of 2"]
    assert tab.each(".sample:first-child .branch", LINES) == [
        [
            "Branch 0, the first of 3",
            "assistant: reasoning_content: A tool.",
            'calls halve: {"number": 8}',
            "tool halve: <b>half</b>",
            "assistant: First.",
        ],
        ["Branch 1, after the first 4 messages of branch 0", "assistant: Second."],
        ["Branch 2, a new conversation", "user: Check 2.", "assistant: Fine."],
    ]
    assert tab.each(".note") == ["[… 18 more branches …]"]
    tab.enter("#words", "check 29")
    assert tab.each(".reward") == ["0"] and tab.problems() == []


def test_prompts_completions_reasons_and_names_stay_text(tab, tmp_path):
    chat = [{"role": "user", "content": MARKUP}]
    scoring = {"reward": None, "reward_parts": {MARKUP: 1, "judge": None}, "reward_reasons": {MARKUP: MARKUP}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "<i>", "arguments": {}}}]}
    episode = {"prompt": "p", "env_transcript": [call, {"role": "tool", "name": "<i>", "content": MARKUP}]}
    rows = [{"prompt": chat, "completion": f"{MARKUP}\x1b\u202e", **scoring}, episode]
    for index, path in enumerate(paths := (tmp_path / "<b>", tmp_path / "<img src=x>")):
        config = {"params": {MARKUP: f"{MARKUP}{index}"}}
        write_run(path, [{f"{MARKUP}/loss": 1}], [task(1, MARKUP, "<i>:0", 0, 1)], config, [rows])
        write_held_out(path, "<img src=x>", 1, {MARKUP: index})
        (path / "graph.json").write_text(json.dumps([{"name": MARKUP, "pool": None, "seat": MARKUP}]))
        mark_as_fork(path, MARKUP, 1)
    tab.open(report(*paths))
    assert tab.each(".prompt") == [MARKUP, f"user: {MARKUP}", "p"]
    assert tab.each(".sample .completion")[0] == rf"{MARKUP}\u001b\u202e"
    assert tab.each(".turn") == ["calls <i>: {}", f"tool <i>: {MARKUP}"]
    (reason,) = tab.each(".reason")
    assert reason.endswith(f": {MARKUP}") and tab.each(".part")[1] == "judge none"
    assert tab.each("#differences td") == [f"params.{MARKUP}", f"{MARKUP}0", f"{MARKUP}1"]
    assert tab.each("h1") == ["<b>"] and tab.each(".flow .name") == [MARKUP]
    assert tab.evaluate("[window.ran ?? 0, document.images.length, document.scripts.length]") == [0, 0, 2]
    assert tab.problems() == []


def test_a_long_run_gives_a_page_of_bounded_size_with_its_true_ends_spikes_and_extremes(tab, tmp_path, monkeypatch):
    monkeypatch.setattr("chatflow.storage.sample_files._BLOCK_BYTES", 100_000)
    draw, steps = random.Random(0), 3000
    rows = [{"reward": 0.8 + draw.random() / 10, "kl": 99 if step == 1234 else 1} for step in range(steps)]
    rows[0]["reward"], rows[-1]["reward"] = 0.1, 0.2
    for step, row in enumerate(rows):
        row["step_seconds"] = 1 if step % 10 else 100
    devices = " ".join(f"main:{slot}" for slot in range(48))
    tasks = [task(1 + at // 5, f"op{at % 5}", devices, at, at + 1) for at in range(5 * 1200)]
    texts = [{"prompt": "p", "completion": f"{'x' * 3000} the end", "reward": at * 37 % 512} for at in range(512)]
    run = write_run(tmp_path, rows, tasks, samples=[texts[:40]] * 44 + [texts])
    write_held_out(tmp_path, "eval", 0, {f"{'<é' * 1000}{at}": at for at in range(300)})
    assert len(run.tasks) < len(tasks) and len(run.tasks) % 5 == 0 and run.tasks[-1] == tasks[-1]
    page = report(tmp_path)
    assert page.stat().st_size < 4e6
    spikes = data_of(page.read_text())["runs"][0]["curves"]["kl"]
    assert len(spikes) <= 300 and max(max(point[1:4]) for point in spikes) == 99
    tab.open(page)
    assert tile(tab, "reward")[1:] == ["0.2", "at step 3,000", "from 0.1 at step 1"]
    assert ["Step time", "1 s", "median of all steps"] in tab.each(".tiles > div", LINES)
    tab.point("[data-key=reward] .curve")
    mean, first, last = re.match(r"([\d.]+) mean of steps ([\d,]+) to ([\d,]+),", readings(tab, "reward")[0]).groups()
    own = [row["reward"] for row in rows[int(first.replace(",", "")) - 1 : int(last.replace(",", ""))]]
    assert len(own) > 1 and float(mean) == pytest.approx(sum(own) / len(own), abs=6e-4)
    assert tab.each("#timeline .device") == ["main:0 +47"]

    *shown, _ = tab.each("#step option")
    assert (shown[0], shown[-1]) == ("45", "1") and f"from {len(shown)} of the 45 steps" in tab.each("#scope")[0]
    assert tab.each(".reward")[:8] == [str(511 - at) for at in range(8)]
    assert tab.each(".completion")[0].endswith("x the end")
    tab.enter("#order", "low")
    assert tab.each(".reward")[:8] == [str(at) for at in range(8)] and tab.each(".rank")[2] == "3rd lowest of 512"
    tab.each("#more", "e.click()")
    held, lacking = len(tab.each(".sample")), sum(int(text.split()[3]) for text in tab.each(".gap"))
    assert held + lacking == 512 and tab.each("#held")[0].startswith(f"The page holds {held} of the 512 samples")
    assert tab.problems() == []


def test_a_run_in_an_object_store_gets_its_page_there(tab, run, s3_uri, tmp_path):
    store = Folder(s3_uri)
    for path in [*run.glob("*.*"), *run.glob("samples/*"), *run.glob("eval/*/*")]:
        if path.name != "report.html":
            store.write(str(path.relative_to(run)), path.read_bytes())
    assert main(["report", s3_uri]) == 0
    (page := tmp_path / "report.html").write_bytes(store.read("report.html"))
    (stored,), (local,) = (data_of(each.read_text())["runs"] for each in (page, run / "report.html"))
    assert "?" not in stored.pop("name") and local.pop("name") == "ppo" and stored == local
    tab.open(page)
    assert len(tab.each(".sample")) == 5 and tab.each(".flow") and tab.problems() == []
