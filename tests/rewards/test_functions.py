import base64
import json
import re
import socket
import textwrap
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import nan

import pytest

from chatflow.config.schema import FaultConfig, ModelConfig
from chatflow.flow.call import Call, running
from chatflow.records.errors import Refused, RunFailed
from chatflow.rewards.functions import RewardFunctions
from tests.rewards.rows import ROWS, same, sampled


@pytest.fixture
def rewards(tmp_path):
    """Builds the functions `f` (with `settings`) and, if the code has one, `g`."""

    def rewards(code, classifier_weight=1.0, faults=None, **settings):
        file = tmp_path / "rewards.py"
        file.write_text("import asyncio, threading\nimport numpy as np\n" + textwrap.dedent(code))
        entries = [{"function": f"{file}:f", **settings}, *([f"{file}:g"] if "def g(" in code else [])]
        config = ModelConfig(role="reward", functions=entries, classifier_weight=classifier_weight)
        return RewardFunctions(config, "models.reward", faults)

    return rewards


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    "code",
    [
        "def f(completions, answer, **kwargs): return [c == a for c, a in zip(completions, answer)]",
        "def f(**k): return np.array([len(c) == len(a) for c, a in zip(k['completion_ids'], k['answer'])])",
        "def f(completions, /, *, Answer): return [np.float32(c == a) for c, a in zip(completions, Answer)]",
        "def f(solution_str, ground_truth, extra_info=None): return solution_str == ground_truth",
        "def f(solution_strs, ground_truths): return [s == t for s, t in zip(solution_strs, ground_truths)]",
        "def f(queries, prompts, labels):\n"
        "    return [q == f'{p}{a}</s>' for q, p, a in zip(queries, prompts, labels)]",
        "def f(queries, ps, ys, **kw): return [q == f'{p}{y}</s>' for q, p, y in zip(queries, ps, ys)]",
    ],
)
def test_each_signature_runs_unchanged(rewards, prefix, code):
    functions = rewards(prefix + code)
    functions.check(["prompt", "answer"])
    assert functions.score(ROWS).total == [1, 0, 1]


def test_trl_gets_messages_for_chats_and_its_other_arguments(rewards):
    code = """
    def f(prompts, completions, text, trainer_state, log_metric, log_extra, scale):
        assert prompts == [[{"role": "user", "content": "q"}]]
        assert completions == [[{"role": "assistant", "content": "a"}]]
        assert text == ["from the data"]
        prompts[0].clear()
        log_metric("seen", 1)
        log_extra("words", ["not a number"])
        return [scale * trainer_state.global_step / trainer_state.max_steps]
    """
    row = sampled(0, "a", prompt=[{"role": "user", "content": "q"}], data_text="from the data")
    functions = rewards(code, params={"scale": 2})
    functions.check(["prompt", "text"])
    scores = functions.score([row], step=3, steps=8)
    assert (scores.total, scores.extras, len(row["prompt"])) == ([0.5], {"f/seen": [1]}, 1)


def test_the_dicts_of_verl_and_openrlhf_are_logged(rewards):
    code = """
    def f(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, ground_truth, extra_info) == ("gsm8k", "7", {})
        return {"score": 1, "length": len(solution_str), "pred": "text"}
    def g(queries, prompts, labels):
        return {"rewards": np.array([[2.0], [3.0]]), "extra_logs": {"each": np.array([4, 5]), "all": 6}}
    """
    columns = {"data_source": "gsm8k", "reward_model": {"ground_truth": "7"}, "extra_info": None}
    scores = rewards(code).score([sampled(0, "a", **columns), sampled(1, "bb", **columns)])
    assert scores.total == [3, 4]
    assert scores.extras == {"f/length": [1, 2], "g/each": [4, 5], "g/all": [6, 6]}


@pytest.mark.parametrize(
    "code",
    [
        "def f(solution_str, **k): return solution_str == k.get('ground_truth') and not k['extra_info'].get('skip')",
        "def f(solution_str, ground_truth, extra_info=None): return solution_str == extra_info.get('a', ground_truth)",
        "def f(solution_strs, **k): return [s == e.get('a', t) for s, t, e in zip(solution_strs, k['ground_truths'], "
        "k['extra_infos'])]",
    ],
)
def test_a_function_gets_what_verl_always_passes(rewards, code):
    rows = [sampled(0, text, reward_model={"ground_truth": "7"}) for text in "78"]
    assert rewards(code).score(rows).total == [1, 0]


GROUPS = [sampled(index // 2, "x" * (index + 1)) for index in range(6)]


@pytest.mark.parametrize("settings", [{}, {"batch_size": 1}, {"batch_size": 4, "concurrency": 2}, {"batch_size": 5}])
@pytest.mark.parametrize(
    "code",
    [
        """
        def f(completions, log_metric, log_extra):
            for c in completions:
                log_metric("mean", len(c))
                log_extra("each", [2 * len(c)])
            return [len(c) for c in completions]
        """,
        "async def f(solution_strs): return [dict(score=n, mean=n, each=2 * n) for n in map(len, solution_strs)]",
        "def f(solution_str): return dict(score=(n := len(solution_str)), mean=n, each=2 * n)",
        """
        def f(texts, prompts, labels):
            n = np.array([text.count("x") for text in texts])
            return {"rewards": n.squeeze(), "extra_logs": {"mean": n.mean(keepdims=True), "each": 2 * n[:, None]}}
        """,
    ],
)
def test_scores_and_logs_do_not_depend_on_batch_size_or_concurrency(rewards, code, settings):
    scores = rewards(code, **settings).score(GROUPS)
    assert scores.total == [1, 2, 3, 4, 5, 6]
    assert list(scores.extras) == ["f/each", "f/mean"]
    assert scores.extras["f/each"] == [2, 4, 6, 8, 10, 12] and sum(scores.extras["f/mean"]) == pytest.approx(21)


@pytest.mark.parametrize(("size", "calls"), [(None, [6]), (1, [1] * 6), (3, [2, 2, 2]), (4, [4, 2])])
def test_a_call_has_at_most_batch_size_samples_and_keeps_groups_that_fit(rewards, size, calls):
    seen = []
    code = "def f(completions, note): return note(len(completions)) or [0] * len(completions)"
    rewards(code, batch_size=size, params={"note": seen.append}).score(GROUPS)
    assert seen == calls


def test_the_row_that_raises_is_found_in_any_batch(rewards):
    code = "def f(completions): return [12 / (len(c) - 2) / (len(c) - 5) for c in completions]"
    scores = rewards(code, batch_size=4, concurrency=2, on_error="unscored").score(GROUPS)
    assert scores.total == same([3, nan, -6, -6, nan, 3])
    assert ["'xx'" in message for message in scores.failures] == [True, False]


def test_parts_sum_by_weight_and_none_drops_out(rewards):
    code = "def f(completions): return [1, None, None]\ndef g(completions): return [10, 20, float('nan')]"
    assert rewards(code, weight=2).score(ROWS).total == same([12, 20, nan])
    assert rewards(code, weight=0).score(ROWS).total == same([10, 20, nan])
    scores = rewards(code, classifier_weight=0.5).score(ROWS, classifier=[4, 6, 8])
    assert scores.total == [13, 23, 4]
    assert scores.parts == {"classifier": [4, 6, 8], "f": same([1, nan, nan]), "g": same([10, 20, nan])}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "def f(completions, answers): ...",
            'f needs "answers", which is no column of the data; did you mean "answer"',
        ),
        ("def f(data_source, solution_str): ...", 'f needs "data_source"'),
        ("def f(prompt, response): ...", "would never see a completion"),
        ("f = 3", "is not a function"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_before_the_run(rewards, code, message):
    with pytest.raises(Refused, match=re.escape(message)):
        rewards(code).check(["prompt", "answer"])


def test_two_parts_cannot_share_a_name(rewards):
    with pytest.raises(Refused, match='logged as "g"'):
        rewards("def f(completions): ...\ndef g(completions): ...", name="g")


@pytest.mark.parametrize(
    "code",
    [
        "def f(completions): return [2 / (len(c) - 2) for c in completions]",
        "def f(solution_str): return 2 / (len(solution_str) - 2)",
        "async def f(solution_str): return 2 / (len(solution_str) - 2)",
    ],
)
def test_an_exception_names_function_and_row_or_leaves_that_row_unscored(rewards, code):
    code += "\ndef g(completions): return [0] * len(completions)"
    with pytest.raises(RunFailed) as failure:
        rewards(code).score(ROWS)
    assert str(failure.value).startswith("models.reward.functions.0: f failed on prompt_index 4 (completion 'bb')")
    assert 'rewards.py", line 3' in str(failure.value) and "ZeroDivisionError" in str(failure.value)
    scores = rewards(code, on_error="unscored").score(ROWS)
    assert scores.total == same([-2, nan, 2])
    assert len(scores.failures) == 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("[1]", "prompt_index 4, 9: it returned 1 scores for 3 completions"),
        ("None", "it returned None; return a list"),
        ("1.0", "one number for 3 completions; return a list with a score for each, or set batch_size: 1"),
        ("[1, 2, '3']", "prompt_index 9 (completion 'ccc'): it returned '3' as a score"),
        ("[1, 2, float('inf')]", "returned inf"),
        ("[1, 2, -1e39]", "returned -1e+39 as a score; return a finite number within ±3.4e+38"),
        ("[1, 2, 10**400]", "returned 1000"),
        ("[1, 2, 10**5000]", "returned a value of the type int as a score"),
        ("{'rewards': [1, 2, 3], 'extra_logs': [4]}", "returned [4] as extra_logs"),
    ],
)
def test_a_result_that_is_no_score_is_named(rewards, result, message):
    with pytest.raises(RunFailed, match=re.escape(message)):
        rewards(f"def f(completions): return {result}").score(ROWS)


@pytest.mark.parametrize(
    ("last", "weight", "message"),
    [
        (1e30, 1e10, "f failed on prompt_index 9 (completion 'ccc'): it returned 1e+30 and its weight is 1e+10"),
        (1e30, 1e300, "its weight is 1e+300"),
        (3e38, 1, "f failed on prompt_index 9 (completion 'ccc'): it brought the sum of the parts to 5e+38"),
    ],
)
def test_a_product_or_a_sum_beyond_float32_fails_as_an_infinity_does(rewards, last, weight, message):
    code = f"def f(completions): return [0, 0, {last}]\ndef g(completions): return [1, 3.4e38, 2e38]"
    with pytest.raises(RunFailed, match=re.escape(message)):
        rewards(code, weight=weight).score(ROWS)
    scores = rewards(code, weight=weight, on_error="unscored").score(ROWS)
    assert scores.total == same([1, 3.4e38, nan]) and message in scores.failures[0]


def test_a_weighted_classifier_beyond_float32_is_named(rewards):
    with pytest.raises(RunFailed, match="its classifier gave 4 and classifier_weight is 1e"):
        rewards("def f(solution_str): return 0", classifier_weight=1e38).score(ROWS, classifier=[1, 4, 1])


def test_looking_for_the_row_does_not_hide_the_first_error(rewards):
    with pytest.raises(RunFailed, match=r"(?s)prompt_index 4, 9:.*KeyError"):
        rewards("def f(completions): return {}[completions[2]]").score(ROWS)


def test_a_bad_score_leaves_only_its_own_row_unscored(rewards):
    assert rewards("def f(completions): return [1, '2', 3]", on_error="unscored").score(ROWS).total == same([1, nan, 3])


def test_a_plain_function_runs_on_the_calling_thread(rewards):
    functions = rewards("def f(solution_str): return threading.get_ident()", retries=1)
    beats = []
    assert set(functions.score(ROWS, on_progress=lambda: beats.append(1)).total) == {threading.get_ident()}
    assert len(beats) == 3


@pytest.mark.parametrize("kind", ["threading", "asyncio"])
def test_calls_overlap_up_to_the_limit(rewards, kind):
    declare, wait = ("async def", "await ") if kind == "asyncio" else ("def", "")
    code = f"""
    barrier, active = {kind}.Barrier(3), []
    {declare} f(solution_str):
        active.append(1)
        {wait}barrier.wait()
        seen = len(active)
        {wait}barrier.wait()
        active.pop()
        return seen
    """
    functions = rewards(code, concurrency=3, timeout=20)
    assert functions.score(ROWS * 2).total == functions.score(ROWS * 2).total == [3] * 6


@pytest.mark.parametrize(
    "code",
    [
        "def f(solution_str): return solution_str != 'bb' or threading.Event().wait(3)",
        "async def f(solution_str): return solution_str != 'bb' or await asyncio.Event().wait()",
    ],
)
def test_a_call_that_hangs_times_out(rewards, code):
    scores = rewards(code, timeout=0.5, on_error="unscored").score(ROWS)
    assert scores.total == same([1, nan, 1])
    assert scores.failures == [
        "models.reward.functions.0: f failed on prompt_index 4 (completion 'bb'): it took over 0.5 s"
    ]


def test_a_coroutine_that_blocks_its_loop_times_out_too_and_is_counted(rewards, caplog):
    released, seen = threading.Event(), []
    code = "async def f(solution_str, wait, note): return note(solution_str) or solution_str == 'z' or wait()"
    functions = rewards(code, timeout=0.2, on_error="unscored", params={"wait": released.wait, "note": seen.append})
    assert ["took over 0.2 s" in message for message in functions.score(ROWS).failures] == [True] * 3
    assert "f has had 1 of its threads abandoned" in caplog.text
    released.set()
    functions.score([sampled(0, "z")])
    assert seen == ["a", "z"]  # the calls that timed out behind the first never began


def test_abandoned_threads_are_counted_and_limited(rewards, caplog):
    released = threading.Event()
    settings = {"timeout": 0.02, "on_error": "unscored", "params": {"wait": released.wait}}
    functions = rewards("def f(solution_str, wait): wait()", faults=FaultConfig(max_abandoned_threads=4), **settings)
    with running(call := Call("score", 1)):
        assert functions.score(ROWS).total == same([nan] * 3)
    assert call.metrics["abandoned_threads"].value == 3
    assert "functions.0: f has had 3 of its threads abandoned" in caplog.text and "Set processes" in caplog.text
    with pytest.raises(RunFailed, match=r"left 5 threads running .*max_abandoned_threads is 4.*Set processes"):
        functions.score(ROWS)
    released.set()
    functions.score(ROWS)  # threads that have ended no longer count


@pytest.mark.parametrize(("prefix", "settings"), [("", {}), ("", {"timeout": 20}), ("async ", {})])
@pytest.mark.parametrize("error", ["SystemExit", "StopIteration", "asyncio.CancelledError"])
def test_an_error_that_would_upset_an_event_loop_fails_only_its_row(rewards, prefix, settings, error):
    code = f"{prefix}def f(solution_str):\n    if solution_str == 'a': raise {error}\n    return 1"
    scores = rewards(code, on_error="unscored", **settings).score(ROWS)
    assert scores.total == same([nan, 1, 1])
    assert error.rpartition(".")[2] in scores.failures[0]


def test_a_plain_function_may_run_a_loop_return_a_coroutine_or_be_interrupted(rewards):
    assert rewards("def f(solution_str): return asyncio.run(asyncio.sleep(0, 2))").score(ROWS).total == [2] * 3
    assert rewards("def f(solution_str): return asyncio.sleep(0, 3)").score(ROWS).total == [3] * 3
    with pytest.raises(KeyboardInterrupt):
        rewards("def f(solution_str): raise KeyboardInterrupt", retries=2, on_error="unscored").score(ROWS)


def test_other_rows_go_on_during_the_pause_before_a_retry(rewards):
    calls = []
    code = "def f(solution_str, calls):\n    calls(solution_str)\n    raise OSError"
    rewards(code, retries=1, on_error="unscored", params={"calls": calls.append}).score(ROWS)
    assert calls[:2] == ["a", "bb"] and sorted(calls) == ["a", "a", "bb", "bb", "ccc", "ccc"]


def test_retries(rewards):
    code = "tries = iter([0, 0, 1])\ndef f(solution_str): return 1 / next(tries)"
    assert rewards(code, retries=2).score(ROWS[:1]).total == [1]
    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        rewards(code + " ", retries=1).score(ROWS[:1])


@pytest.fixture
def server():
    """A server on the loopback, which answers by a script: a status, "hang", a body, or a function that gives one."""
    script, requests, heads, done = [], [], [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            heads.append((self.path, self.headers["Authorization"]))
            action = script.pop(0)
            if action == "hang":
                done.wait()
                return
            if callable(action):
                action = action(body)
            self.send_response(action if isinstance(action, int) else 200)
            self.end_headers()
            self.wfile.write(b"busy" if isinstance(action, int) else action.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()

        def server(actions, url="http://me:secret@127.0.0.1:{port}/reward", **settings):
            script.extend(actions)
            entry = {"function": url.format(port=httpd.server_port), **settings}
            return RewardFunctions(ModelConfig(role="reward", functions=[entry]), "models.reward"), requests

        server.heads, server.port = heads, httpd.server_port
        yield server
        done.set()
        httpd.shutdown()


def test_a_server_is_asked_again_after_an_error_and_a_timeout(server):
    functions, requests = server([503, "hang", '{"rewards": [1, null, 0.5]}'], timeout=1)
    assert functions.score(ROWS).parts == {"server": same([1, nan, 0.5])}
    assert requests == 3 * [
        {
            "query": ["<s>q4a</s>", "<s>q4bb</s>", "<s>q9ccc</s>"],
            "prompts": ["<s>q4", "<s>q4", "<s>q9"],
            "labels": ["a", "a", "ccc"],
        }
    ]


def test_a_server_gets_single_queries_at_once_and_answers_each_with_one_number(server):
    together = threading.Barrier(3)

    def answer(body):
        together.wait(20)
        [query] = body["query"]
        return json.dumps({"rewards": len(query), "extra_logs": {"label": len(body["labels"][0])}})

    scores = server([answer] * 3, batch_size=1, concurrency=3, retries=0)[0].score(ROWS)
    assert (scores.total, scores.extras) == ([10, 11, 12], {"server/label": [1, 1, 3]})


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (500, "answered 500 .*busy"),
        ("<html>", "must send JSON"),
        pytest.param("[" * 10**5, "must send JSON", id="deep"),
    ],
)
def test_a_failing_server_is_named_without_its_password(server, action, message):
    with pytest.raises(RunFailed, match=f"http://127.0.0.1.* prompt_index 4, 9: .*{message}") as failure:
        server([action], retries=0)[0].score(ROWS)
    assert "secret" not in str(failure.value)


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


def test_a_server_that_is_down_is_named_without_its_query(server, closed_port):
    with pytest.raises(RunFailed, match=r"/reward failed .* did not answer: .*Connection refused\n") as failure:
        server([], f"http://me:secret@127.0.0.1:{closed_port}/reward?key=secret", retries=0)[0].score(ROWS)
    assert "secret" not in "".join(traceback.format_exception(failure.value.with_traceback(None)))


def test_the_login_comes_from_the_url_alone(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login other password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for login in ("me:%E2%82%AC%40@", ""):
        server(["[1, 2, 3]"], f"http://{login}127.0.0.1:{{port}}/?key=1")[0].score(ROWS)
    assert server.heads == [("/?key=1", f"Basic {base64.b64encode('me:€@'.encode()).decode()}"), ("/?key=1", None)]


def test_a_proxy_is_used_for_any_host_but_the_loopback(server, closed_port, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.port}")
    other = f"http://127.0.0.2:{closed_port}/reward"
    for url in (other, "http://127.0.0.1:{port}/reward"):
        server(["[1, 2, 3]"], url)[0].score(ROWS)
    assert [path for path, _ in server.heads] == [other, "/reward"]  # a proxy is sent the whole URL


def test_a_malformed_proxy_is_reported_without_its_password(server, closed_port, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", "http://me:secret@127.0.0.1:99999")
    with pytest.raises(RunFailed, match="malformed") as failure:
        server([], f"http://127.0.0.2:{closed_port}/reward", retries=0)[0].score(ROWS)
    assert "secret" not in str(failure.value)


@pytest.mark.parametrize(
    ("code", "settings", "warning"),
    [
        ("def f(solution_str): return 1", {"batch_size": 4}, "batch_size has no effect"),
        ("def f(solution_str): return 1", {"batch_size": 1, "concurrency": 4}, None),
        ("def f(completions): return 1", {"batch_size": 4}, None),
    ],
)
def test_a_batch_size_for_a_function_of_one_sample_is_warned_of(rewards, code, settings, warning):
    warnings = rewards(code, **settings).warnings
    assert [warning in each for each in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    "code", ["def f(solution_str, ground_truth): return ground_truth", "def f(queries, prompts, labels): return labels"]
)
def test_a_reward_model_without_a_ground_truth_does_not_hide_the_answer(rewards, code):
    """As in a mixed table, whose rows all have every column and key."""
    nested = [{"style": "model"}, {"ground_truth": None}, {"ground_truth": 0}]
    rows = [sampled(index, "a", reward_model=each, answer=7) for index, each in enumerate(nested)]
    assert rewards(code).score(rows).total == [7, 7, 0]
