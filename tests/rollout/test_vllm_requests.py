"""A row's request stays alive in vLLM between time slices. Each test runs on a stand-in and on the real vLLM."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from chatflow.models.rows import TokenRow
from chatflow.parallel.mesh import Axis
from chatflow.records.errors import RunFailed
from chatflow.rollout.engine import Rollout
from chatflow.rollout.queue import RolloutQueue
from chatflow.rollout.request import SamplingParams
from chatflow.rollout.stop_strings import StopStrings, TokenBytes
from chatflow.rollout.vllm.arguments import vllm_arguments
from chatflow.rollout.vllm.child import PYTHON, ChildProcess, Peer
from chatflow.rollout.vllm.engine import VllmEngine
from chatflow.tokenization.tokenizer import Tokenizer
from tests.engines import (
    INSTANT,
    cut_at,
    needs_vllm,
    requests,
    save_lm,
    spanning_strings,
    through_one_buffer,
    tokens,
    vllm_config,
)
from tests.models.reference import plain_lm, plain_scores

PARAMS = SamplingParams(40, 1.5, logprob_temperature=1.5)
ASKED = requests((200, 9), 3)
SLOTS = 8  # as in the stand-in


class Recorded(VllmEngine):
    """It records the requests and aborts that go to the child process."""

    submitted = aborted = None

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._child.send = self._send

    def _send(self, message):
        if isinstance(message, tuple) and message[0] in ("step", "drain"):
            self.aborted += message[1][0]
            self.submitted += message[1][1] if message[0] == "step" else []
        ChildProcess.send(self._child, message)

    def lengths(self):
        return [len(request["tokens"]) for request in self.submitted]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [save_lm(tmp_path_factory.mktemp("weights"), seed=seed) for seed in range(2)]


@pytest.fixture(scope="module", params=["stand-in", pytest.param("real", marks=needs_vllm)])
def started(request, paths, tmp_path_factory):
    config, env = vllm_config(paths[0], {"engine_args": {"max_num_seqs": SLOTS}}, {"kv_cache_tokens": 1024}), {}
    if request.param == "stand-in":
        folder = tmp_path_factory.mktemp("stand-in")
        shutil.copy(Path(__file__).with_name("vllm_stand_in.py"), folder / "vllm.py")
        env = {PYTHON: "", "PYTHONPATH": str(folder)}
    arguments = vllm_arguments(config, config.models["actor"], "cpu", 1)
    engine = Recorded(arguments, key="k", peer=Peer(), env=env, on_progress=int)
    engine.submitted, engine.aborted, engine.is_real = [], [], request.param == "real"
    yield engine
    engine.close()


@pytest.fixture
def engine(started, paths):
    started.load_weights(through_one_buffer(paths[0]))
    started.submitted, started.aborted = [], []
    return started


def begin(engine, asked=ASKED, params=PARAMS):
    queue, rows = RolloutQueue(engine.for_queue(), Axis(), int), [Rollout(one, params, engine) for one in asked]
    queue.add("batch", rows, {})
    return queue, rows


def advance(queue, slices=math.inf, version=0):
    """Runs that many slices of one step each, or as many as the rows need. Returns their number."""
    count = 0
    while count < slices and any(queue.unfinished().values()):
        queue.advance(INSTANT, version)
        count += 1
    return count


def lengths(rows):
    return [len(row.whole()) for row in rows]


def assert_sampled_by_their_versions(engine, paths, rows):
    if engine.is_real:
        scored = [TokenRow(row.whole(), torch.tensor([False] * len(row.prompt) + row.sampled).numpy()) for row in rows]
        with torch.no_grad():
            old, new = (plain_scores(plain_lm(path), scored, PARAMS.temperature)[0] for path in paths)
    else:
        old, new = (-abs(sum(float(weight.sum()) for _, weight in through_one_buffer(path))) for path in paths)
    versions = torch.tensor([version for row in rows for version in row.versions])
    logprobs = torch.tensor([logprob for row in rows for logprob in row.logprobs])
    assert (logprobs - torch.where(versions == 0, old, new)).abs().max() < 1e-3


def test_a_row_is_submitted_once_however_many_slices_it_takes(engine):
    queue, rows = begin(engine)
    assert advance(queue) >= 40
    assert (engine.lengths(), engine.aborted) == ([200] * 3 + [9] * 3, [])
    assert [row.tokens for row in rows] == tokens(engine.sample(ASKED, PARAMS))


def test_a_later_batch_joins_the_running_rows(engine, paths):
    queue, rows = begin(engine)
    advance(queue, 5)
    later = [Rollout(request, replace(PARAMS, top_k=5), engine) for request in requests([4], 2)]
    queue.add("later", later, {})
    queue.advance(math.inf, 0)
    assert engine.lengths() == [200] * 3 + [9] * 3 + [4] * 2
    assert_sampled_by_their_versions(engine, paths, rows + later)


def test_a_sync_submits_each_row_once_more_and_no_token_of_the_old_weights_follows_it(engine, paths):
    queue, rows = begin(engine)
    advance(queue, 5)
    at_sync, counts = lengths(rows), [len(row.tokens) for row in rows]
    engine.load_weights(through_one_buffer(paths[1]))
    advance(queue, version=1)
    assert engine.lengths()[6:] == at_sync and min(counts) > 0
    assert len({request["seed"] for request in engine.submitted}) == 12
    assert [row.versions for row in rows] == [[0] * count + [1] * (40 - count) for count in counts]
    assert_sampled_by_their_versions(engine, paths, rows)


def test_rows_that_outgrow_the_cache_are_not_submitted_again(engine, paths):
    """On a CPU, vLLM's cache has 12 blocks of 128 tokens here. Each row starts in one block, and then needs two."""
    queue, rows = begin(engine, requests([120] * SLOTS, 1))
    advance(queue, 20)
    assert engine.lengths() == [120] * SLOTS
    assert not engine.is_real or len(rows[-1].tokens) < 12 < len(rows[0].tokens)  # the last row was preempted
    engine.load_weights(through_one_buffer(paths[1]))
    advance(queue, version=1)
    assert len(engine.submitted) == 2 * SLOTS
    assert_sampled_by_their_versions(engine, paths, rows)


def test_rows_go_on_after_sleep(engine, paths):
    queue, rows = begin(engine)
    advance(queue, 5)
    at_sleep = lengths(rows)
    engine.sleep()
    engine.sleep()
    advance(queue)
    assert engine.lengths()[6:] == at_sleep
    assert_sampled_by_their_versions(engine, paths, rows)


def test_an_evaluation_between_slices_is_undisturbed_and_adds_no_token_to_the_waiting_rows(engine, paths):
    alone = tokens(engine.sample(requests([7], 2), PARAMS))
    queue, rows = begin(engine)
    advance(queue, 5)
    before = lengths(rows)
    assert tokens(engine.sample(requests([7], 2), PARAMS)) == alone
    assert lengths(rows) == before and len(engine.aborted) == 6
    advance(queue)
    assert engine.lengths()[10:] == before
    assert_sampled_by_their_versions(engine, paths, rows)


def test_abandoned_rows_are_aborted(engine):
    queue, rows = begin(engine)
    advance(queue, 5)
    before = lengths(rows)
    queue.close()
    advance(begin(engine, requests([4], 1))[0])
    assert engine.aborted == [request["id"] for request in engine.submitted[:6]]
    assert lengths(rows) == before


def test_a_stop_string_aborts_its_request_alone(engine, paths):
    tokenizer, free = Tokenizer.load(paths[0]), tokens(engine.sample(ASKED, PARAMS))
    strings = spanning_strings(tokenizer.hf, free[:2])
    queue, rows = begin(engine, params=replace(PARAMS, stop=StopStrings(strings, TokenBytes(tokenizer))))
    advance(queue)
    assert [row.tokens for row in rows] == [cut_at(tokenizer.hf, ids, strings)[0] for ids in free]
    assert len(engine.submitted) == 12
    assert 0 < len(engine.aborted) == sum(len(row.tokens) < 40 for row in rows) < 6


def test_a_new_turn_is_the_only_new_request_and_goes_before_rows_that_came_later(engine):
    (first,) = (Rollout(request, replace(PARAMS, max_new_tokens=2), engine) for request in requests([5], 1))
    rows = [first, *(Rollout(request, PARAMS, engine) for request in requests([9], 3 * SLOTS))]
    first.in_episode = True
    while first.remaining_tokens or not rows[SLOTS].tokens:
        engine.decode(rows, lambda: False)
    first.begin_turn([40, 41, 42], 2)
    while first.remaining_tokens:
        engine.decode(rows, lambda: False)
    assert engine.lengths() == [5, *[9] * 3 * SLOTS, 5 + 2 + 3]
    assert not any(row.tokens for row in rows[2 * SLOTS + 1 :])


def test_rows_miss_no_token_of_their_requests_when_another_row_fails(engine, paths, monkeypatch):
    def fail(token, logprob):
        raise RunFailed("not finite")

    queue, rows = begin(engine)
    advance(queue, 5)
    with monkeypatch.context() as patch:
        patch.setattr(rows[0], "add", fail)
        with pytest.raises(RunFailed, match="not finite"):
            advance(queue)
    advance(queue)
    assert [len(row.tokens) for row in rows] == [40] * 6 and len(engine.submitted) == 12
    assert_sampled_by_their_versions(engine, paths, rows)


def test_the_choice_of_experts_survives_aborts_and_turns_and_is_asked_for_once(paths, tmp_path):
    """On the second of two tensor ranks, where vLLM by itself records nothing."""
    shutil.copy(Path(__file__).with_name("vllm_stand_in.py"), tmp_path / "vllm.py")
    config = vllm_config(paths[0], model={"routing_replay": True})
    arguments, env = vllm_arguments(config, config.models["actor"], "cpu", 2), {PYTHON: "", "PYTHONPATH": str(tmp_path)}
    engine = Recorded(arguments, key="k", peer=Peer(1, 2), env=env, on_progress=int)
    engine.submitted, engine.aborted = [], []
    stop = StopStrings(("e", "t"), TokenBytes(Tokenizer.load(paths[0], config.data)))
    queue, rows = begin(engine, params=replace(PARAMS, stop=stop))
    advance(queue, slices=3)
    engine.load_weights(through_one_buffer(paths[1]))
    advance(queue)
    for row in rows:
        row.params = PARAMS  # so that this turn is not streamed
        row.begin_turn([7, 8, 9], 5)
    queue.advance(math.inf, 1)
    engine.close()
    assert any(len(row.logprobs) < 45 for row in rows) and sum(not each["routed"] for each in engine.submitted) == 6
    for row in rows:
        expected = [[sorted([token % 256, at % 256])] for at, token in enumerate(row.whole()[:-1].tolist())]
        assert row.routing.first(10**6).tolist() == expected
