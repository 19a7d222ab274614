import itertools

import numpy as np
import pytest

from chatflow.models.packed.packing import pack
from chatflow.models.rows import TokenRow, micro_batches
from tests.models import reference
from tests.models.reference import distinct_prefixes, share_every_prefix, tree_rows


def row(prompt_id, prompt, completion):
    return TokenRow(np.full(prompt + completion, prompt_id), np.arange(prompt + completion) >= prompt)


def test_a_common_prefix_counts_once_and_a_rows_last_token_not_at_all():
    rows = [reference.row([1] * 10, [2 + i] * 3) for i in range(4)]
    assert micro_batches(rows, 18) == [[0, 1, 2, 3]]
    assert micro_batches(rows, 17) == [[0, 1], [2, 3]]
    assert micro_batches([row(i, 10, 3) for i in range(4)], 18) == [[0], [1], [2], [3]]


def test_rows_with_one_system_prompt_share_a_pass_although_they_alternate_with_others():
    rows = [reference.row([1 + i % 2] * 20 + [10 + i], [3, 4]) for i in range(8)]
    assert micro_batches(rows, 28) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    pairs = [reference.row(one.prompt, [answer, 3]) for one in rows[:4] for answer in (6, 5)]
    assert micro_batches(pairs, 26, together=[0, 0, 1, 1, 2, 2, 3, 3]) == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_equal_rows_count_what_the_head_reads():
    rows = [row(1, 2, 10)] * 6
    assert micro_batches(rows, 20) == [[0, 1], [2, 3], [4, 5]]
    assert micro_batches(rows, 12, reads=[np.array([11])] * 6) == [[0, 1, 2, 3, 4, 5]]


def test_sizes_are_even():
    assert [len(batch) for batch in micro_batches([row(i, 2, 1) for i in range(10)], 18)] == [5, 5]
    assert [len(batch) for batch in micro_batches([row(i, 2, 1) for i in range(10)], 6)] == [3, 3, 2, 2]


def test_an_oversize_row_is_alone_and_pairs_stay_whole():
    rows = [row(1, 1, 1), row(2, 1, 50), row(3, 1, 1), row(4, 1, 1)]
    assert micro_batches(rows, 10) == [[0], [1], [2, 3]]
    assert micro_batches(rows, 1, together=[8, 8, 9, 9]) == [[0, 1], [2, 3]]
    assert micro_batches([], 10) == []


def test_unpacked_rows_count_their_padding():
    assert micro_batches([row(1, 9, 1), *[row(2, 1, 1)] * 4], 15, packed=False) == [[0], [1, 2, 3, 4]]


@pytest.mark.parametrize("seed", range(5))
def test_random_trees_keep_the_budget_and_waste_none_of_it(monkeypatch, seed):
    share_every_prefix(monkeypatch)

    def size(rows):
        return max(distinct_prefixes(rows), sum(one.mask.sum() for one in rows))

    generator = np.random.default_rng(seed)
    for _ in range(20):
        rows, budget = tree_rows(generator.integers(10**6), 20, vocabulary=6), generator.integers(5, 80)
        assert len(micro_batches(rows, size(rows))) == 1 < len(micro_batches(rows, size(rows) - 1))
        keys = np.sort(generator.integers(0, 20, 20))
        batches = micro_batches(rows, budget, keys.tolist())
        assert sorted(itertools.chain(*batches)) == list(range(20))
        assert sum(len(set(keys[batch])) for batch in batches) == len(set(keys))
        for batch in batches:
            assert batch == sorted(batch)
            assert size([rows[i] for i in batch]) <= budget or len(set(keys[batch])) == 1


def test_a_pass_packs_no_more_tokens_than_it_was_counted_as():
    for seed in range(100):
        rows, budget = tree_rows(seed, 20, vocabulary=6), 30 + seed // 2
        for batch in micro_batches(rows, budget):
            packing = pack([rows[i] for i in batch], [rows[i].predictors for i in batch])
            assert max(len(packing.tokens), len(packing.reads)) <= budget or len(batch) == 1


def test_the_first_token_cannot_be_scored():
    with pytest.raises(ValueError, match="first token"):
        row(1, 0, 3)
