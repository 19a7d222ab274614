"""The scheduler and the block manager without a model, on a cache whose slots hold tokens."""

from collections import deque

import numpy as np
import pytest

from chatflow.rollout.builtin.block_manager import BlockManager
from chatflow.rollout.builtin.layout import PassLayout, prefill_passes
from chatflow.rollout.builtin.scheduler import MOST_ROWS, DecodeScheduler
from chatflow.rollout.engine import Rollout, SamplingEngine
from chatflow.rollout.request import SampleRequest, SamplingParams

STOP = 0


def rollout(prompt, limit):
    return Rollout(
        SampleRequest(np.array(prompt), (0,)), SamplingParams(limit, 1.0, stop_ids=(STOP,)), SamplingEngine()
    )


def run_and_check(step, slots, block_size):
    """Writes each pass's tokens as a model would, and checks that each span then reads exactly its own sequence."""
    sequences = [prompt.tokens for prompt in step.prompts] + [row.whole() for row in (*step.extend, *step.decode)]
    spans = [*step.prompts.values(), *step.extend.values(), *step.decode.values()]
    sequence_of = {id(span.blocks): tuple(tokens.tolist()) for span, tokens in zip(spans, sequences, strict=True)}
    for parts, _ in prefill_passes(spans, 7):
        layout = PassLayout(parts, block_size)
        inputs = layout.inputs(layout.buffer())
        owners = [sequence_of[id(part.blocks)] for part in parts for _ in part.tokens]
        for owner, token, position, *place in zip(owners, *(each.tolist() for each in inputs[:4]), strict=True):
            assert owner[position] == token
            slots[tuple(place)] = owner[: position + 1]
        for index, part in enumerate(parts):
            positions, owner = np.arange(part.start + len(part.tokens)), sequence_of[id(part.blocks)]
            read = [slots[tuple(place)] for place in layout.places(index, positions).T.tolist()]
            assert read == [owner[: position + 1] for position in positions]


@pytest.mark.parametrize("seed", range(24))
def test_every_row_reads_its_own_tokens_whatever_is_shared_preempted_or_in_flight(seed):
    random, stages, block_size = np.random.default_rng(seed), 1 + seed % 3, (1, 4, 16)[seed // 3 % 3]
    budget = int(random.choice([1, 96, 160, 400]))
    scheduler, slots = DecodeScheduler(BlockManager(budget, block_size), stages), {}
    preambles = [random.integers(1, 3, 20) for _ in range(2)]
    prompts = [
        [*preambles[i % 2][: random.integers(21)], *random.integers(1, 3, random.integers(1, 6))] for i in range(6)
    ]
    coming, queues = [rollout(prompts[random.integers(6)], 12) for _ in range(30)], ([], [])
    while coming or any(queues):
        queue = int(random.random() < 0.2)
        rows = queues[queue]
        for _ in range(min(random.integers(4), len(coming))):
            rows.append(coming.pop())
            rows[-1].in_episode = random.random() < 0.5
        for row in rows:
            if row.in_episode and not row.remaining_tokens and random.random() < 0.4:
                row.in_episode = len(row.tokens) < 15
                row.begin_turn(random.integers(1, 3, random.integers(6)).tolist(), 5)
        scheduler.set_rows(queue, rows)
        in_flight, steps_left = deque(), random.integers(1, 12)
        while True:
            while steps_left and len(in_flight) < stages:
                busy = {row for stepped in in_flight for row in stepped}
                if not (step := scheduler.schedule(busy)).rows:
                    break
                assert busy.isdisjoint(step.rows) and set(step.rows) <= set(rows)
                assert scheduler.blocks.available >= 0 or len(scheduler.running) == 1
                run_and_check(step, slots, block_size)
                in_flight.append(step.rows)
                steps_left -= 1
            if not in_flight:
                break
            for row in in_flight.popleft():
                row.add(int(random.choice([STOP, 1, 2], p=[0.1, 0.45, 0.45])), 0.0)
        rows[:] = [row for row in rows if not row.finished]
    for queue in range(2):
        scheduler.set_rows(queue, [])
    assert not scheduler.schedule().rows and scheduler.blocks.available == scheduler.blocks.capacity


def sample_lengths(lengths, limit, budget, block_size):
    """The rows in each step while others wait, and how many of their own tokens are computed for each one needed."""
    rows = {rollout(np.arange(8) + index // 8, limit): length for index, length in enumerate(lengths)}
    scheduler, at_once, computed = DecodeScheduler(BlockManager(budget, block_size)), [], 0
    scheduler.set_rows(None, list(rows))
    while (step := scheduler.schedule()).rows:
        at_once += [len(step.rows)] * bool(scheduler.waiting)
        computed += sum(len(span.tokens) for span in (*step.decode.values(), *step.extend.values()))
        for row in step.rows:
            row.add(STOP if len(row.tokens) + 1 == rows[row] else 1, 0.0)
    assert [len(row.tokens) for row in rows] == list(lengths)
    return at_once, computed / sum(length - 1 for length in lengths)


@pytest.mark.parametrize(("median", "spread", "block_size"), [(24, 0.5, 4), (24, 1.0, 4), (100, 1.0, 16)])
def test_four_times_as_many_rows_run_as_slots_of_the_greatest_length_would_hold(median, spread, block_size):
    limit, slots = 10 * median, 8
    lengths = np.random.default_rng(0).lognormal(np.log(median), spread, 400).round().clip(1, limit).astype(int)
    at_once, computed = sample_lengths(lengths, limit, slots * (limit - 1) + 8, block_size)
    assert np.mean(at_once) >= 4 * slots
    assert computed < 1.1


def test_rows_that_all_reach_their_limit_are_preempted_only_until_that_is_known():
    overheads = [(sample_lengths([96] * rows, 96, 1600, 4)[1] - 1) * rows for rows in (400, 800)]
    assert 0 < overheads[0] == pytest.approx(overheads[1])


def test_a_pipeline_gives_each_stage_a_share_of_the_rows():
    rows, scheduler = [rollout([1, 2, 3], 5) for _ in range(7)], DecodeScheduler(BlockManager(1000, 4), stages=3)
    scheduler.set_rows(None, rows)
    for row in scheduler.schedule().rows:
        row.add(1, 0.0)
    in_flight = []
    for size in (3, 3, 1, 0):
        stepped = scheduler.schedule(in_flight).rows
        assert len(stepped) == size
        in_flight += stepped


def test_a_step_has_a_bounded_number_of_rows_however_large_the_cache():
    at_once, computed = sample_lengths([3] * 2500, 3, 10**6, 4)
    assert set(at_once) == {MOST_ROWS} and computed == 1
