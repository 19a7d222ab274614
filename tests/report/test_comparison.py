import numpy as np
import pytest

from chatflow.report.bootstrap import paired_difference
from chatflow.report.comparison import compare
from chatflow.report.comparison_section import comparison_lines
from chatflow.report.stored import read_run
from chatflow.storage.folder import Folder
from scripts.simulate_comparison import simulate
from tests.folders import data_of, mark_as_fork, report, write_held_out, write_run


@pytest.fixture
def runs(tmp_path):
    for name in "abc":
        write_run(tmp_path / name, [{"eval/reward": 0.25}])
    return [tmp_path / name for name in "abc"]


def compared(*paths):
    found = compare([read_run(Folder(path)) for path in paths])
    return found.results, "\n".join(comparison_lines(found))


def numbered(rewards):
    return {f"prompt {index}": reward for index, reward in enumerate(rewards)}


@pytest.mark.parametrize(
    "draw", [lambda random: random.normal(0.3, 2, 400), lambda random: random.integers(-1, 2, 400)]
)
def test_with_many_prompts_the_interval_is_that_of_the_central_limit_theorem(draw):
    values = draw(np.random.default_rng(0))
    found, error = paired_difference(values), values.std() / len(values) ** 0.5
    expected = [values.mean() - 1.96 * error, values.mean() + 1.96 * error]
    assert [found.low, found.high] == pytest.approx(expected, abs=0.1 * error)
    mirrored = paired_difference(-values[::-1])
    assert (mirrored.mean, mirrored.low, mirrored.high) == (-found.mean, -found.high, -found.low)


def test_intervals_hold_the_true_difference_and_equal_runs_are_seldom_told_apart():
    covered, false_alarms = simulate("0 or 1", 100, trials=200)
    assert 0.9 <= covered <= 0.99 and false_alarms <= 0.05


@pytest.mark.parametrize(("gains", "is_within_noise"), [(4, True), (5, True), (6, False)])
def test_a_few_gains_count_only_where_the_sign_test_agrees(gains, is_within_noise):
    found = paired_difference([1] * gains + [0] * (100 - gains))
    assert found.low > 0 and found.p_value == pytest.approx(2 / 2**gains, abs=0.01)
    assert found.is_within_noise == is_within_noise


def test_pairing_finds_a_gain_that_the_spread_of_the_prompts_would_hide(runs):
    a, b, _ = runs
    write_held_out(a, "eval", 5, numbered(range(0, 4000, 100)))
    write_held_out(b, "eval", 5, numbered(100 * at - at % 3 for at in range(40)))
    (result,), text = compared(a, b)
    assert result.rewards == (1950, 1950 - 39 / 40) and result.difference.mean == pytest.approx(-39 / 40)
    assert "0 higher, 26 lower, 14 equal" in text and "Beyond noise: b scores lower than a." in text
    assert [pair.difference for pair in result.most_changed] == [-2] * 10 and "unreliable" not in text


@pytest.mark.parametrize(
    ("after", "verdict", "caution"),
    [
        ([0] * 40, "Within noise: every prompt has the same reward", "a bootstrap gives no interval"),
        ([1] * 40, "Beyond noise", "a bootstrap gives no interval"),
        ([1] * 3, "Within noise: swapping the runs", "a bootstrap gives no interval"),
        ([1], "Within noise: swapping the runs", "a bootstrap gives no interval"),
        ([1, 2, 3, 4], "Within noise: although the interval leaves out 0", "fewer than 30 prompts"),
        ([1, -1] + [0] * 38, "Within noise: the interval includes 0", "only 2 prompts changed"),
    ],
)
def test_an_interval_that_cannot_be_trusted_says_so(runs, after, verdict, caution):
    a, b, _ = runs
    write_held_out(a, "eval", 5, numbered([0] * len(after)))
    write_held_out(b, "eval", 5, numbered(after))
    _, text = compared(a, b)
    assert verdict in text and caution in text and ("95% interval" in text) == (len(set(after)) > 1)


def test_prompts_pair_by_their_text_and_unscored_ones_are_counted(runs):
    a, b, _ = runs
    write_held_out(a, "x", 5, [("own", 9), ("twin", 1), ("moved", [1, None, 3]), ("twin", 5), ("dead", 1)])
    write_held_out(b, "x", 5, [("moved", 4), ("dead", [None, None]), ("new", 0), ("twin", 8), ("more", 0)])
    (result,), text = compared(a, b)
    assert [(pair.other.typical["prompt"], pair.difference) for pair in result.most_changed] == [
        ("twin", 3),
        ("moved", 2),
    ]
    assert result.rewards == (3.5, 6)
    assert "the other run lacks them: 2 prompts of a and 2 prompts of b." in text
    assert "no scored sample: 1 prompt of b." in text and "being unscored: 1 sample of a." in text


def test_sets_that_cannot_be_compared_are_named(runs):
    a, b, _ = runs
    for name, ours, theirs in (("apart", {"p": 1}, {"q": 1}), ("unscored", {"p": 1}, {"p": None})):
        write_held_out(a, name, 5, ours)
        write_held_out(b, name, 5, theirs)
    write_held_out(b, "extra", 5, {"p": 1})
    (a / "eval/notes.txt").write_text("mine")
    results, text = compared(a, b)
    assert not results and "b has the held-out set extra and a does not" in text
    assert "on apart. They share no prompt." in text and "on unscored. No prompt was scored in both." in text


@pytest.mark.parametrize(
    ("theirs", "fork", "steps"),
    [
        ([0, 10, 20], None, [(20, 20)]),
        ([0, 10, 15], None, [(10, 10), (20, 15)]),
        ([0, 7], None, [(20, 7)]),
        ([20, 30], 20, [(20, 30)]),
        ([20, 30], 10, [(20, 20), (20, 30)]),
    ],
)
def test_runs_of_different_lengths_are_compared_at_one_step_too(runs, theirs, fork, steps):
    a, b, _ = runs
    for path, own in ((a, [0, 10, 20]), (b, theirs)):
        for step in own:
            write_held_out(path, "eval", step, {"p": step})
    if fork:
        mark_as_fork(b, a, fork)
    results, text = compared(a, b)
    assert [each.steps for each in results] == [each.rewards for each in results] == steps
    assert ("whose steps differ" in text) == (steps != [(20, 20)])


def test_each_run_is_compared_with_the_first_that_has_completions(runs):
    a, b, c = runs
    write_held_out(b, "eval", 1, {"p": 0})
    write_held_out(c, "eval", 1, {"p": 1})
    (result,), text = compared(a, b, c)
    assert result.runs == ("b", "c") and "a has no held-out completions" in text and "0.25 at step 1" in text
    write_held_out(a, "eval", 1, {"p": 0})
    results, text = compared(a, b, c)
    assert [each.runs for each in results] == [("a", "b"), ("a", "c")] and "Each of the 2 comparisons" in text


def test_another_reward_or_temperature_is_pointed_out(tmp_path):
    for name, number in (("a", 1), ("b", 2)):
        models = {"judge": {"role": "reward", "path": name}, "actor": {"role": "policy", "path": name}}
        write_run(tmp_path / name, config={"seed": number, "eval": {"temperature": number}, "models": models})
        write_held_out(tmp_path / name, "eval", 1, {"p": 0})
    assert "sampled or scored (eval.temperature, models.judge.path)" in compared(tmp_path / "a", tmp_path / "b")[1]


def test_the_command_prints_names_as_text_and_bounds_the_prompts_in_the_page(runs, capsys):
    a, b, _ = runs
    for name in [*map(str, range(29)), "\x1b[2J"]:
        for gain, path in enumerate((a, b)):
            write_held_out(path, name, 1, {f"{at}{'<' * 2000}": gain for at in range(4)})
    results = data_of(report(a, b).read_text())["comparison"]["results"]
    assert [(len(each["prompts"]), each["changed"]) for each in results] == [(1, 4)] * 30
    out = capsys.readouterr().out
    assert "\x1b" not in out and r"Held-out set \x1b[2J: b at step 1 against a at step 1" in out
