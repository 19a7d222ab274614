import random

import pytest

from chatflow.schedule.shards import shard_rows


@pytest.mark.parametrize("seed", range(50))
def test_every_row_lands_once_in_the_same_mini_batch_on_any_number_of_ranks(seed):
    rng = random.Random(seed)
    ids = [(group, sample) for group in range(rng.randint(1, 7)) for sample in range(rng.randint(1, 4))]
    tokens = {row: rng.randint(1, 50) for row in ids}
    scope, mini_batches, ranks = rng.choice(["row", "group"]), rng.randint(1, 3), rng.randint(2, 5)
    (alone,) = shard_rows(ids, tokens, 1, scope, mini_batches)
    shards = shard_rows(ids, tokens, ranks, scope, mini_batches)

    assert [row for part in alone for row in part] == ids
    for index, part in enumerate(alone):
        assert [row for shard in shards for row in shard[index]] == part
        heaviest = max(sum(tokens[row] for row in shard[index]) for shard in shards)
        assert heaviest <= sum(tokens[row] for row in part) / ranks + 50 * (4 if scope == "group" else 1)
    if scope == "group":
        homes = {(row[0], rank, i) for rank, shard in enumerate(shards) for i, part in enumerate(shard) for row in part}
        assert len(homes) == len({row[0] for row in ids})


def test_ranks_are_balanced_by_tokens_not_rows():
    tokens = {(0,): 90, (1,): 30, (2,): 30, (3,): 30}
    assert shard_rows(list(tokens), tokens, 2, "row") == [[[(0,)]], [[(1,), (2,), (3,)]]]
