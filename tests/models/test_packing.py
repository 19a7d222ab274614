"""The prefix tree of a packing, against what each row holds on its own."""

import numpy as np
import pytest

from chatflow.models.packed.packing import Span, pack
from tests.models.reference import distinct_prefixes, row, share_every_prefix, tree_rows


def history(packing, place):
    """The tokens that the one at `place` sees, by the spans."""
    span = next(span for span in packing.spans if place in span.places)
    own = packing.tokens[span.places.start : place + 1].tolist()
    return own if span.parent is None else history(packing, packing.spans[span.parent].places[span.fork - 1]) + own


@pytest.mark.parametrize("all_shared", [True, False])
@pytest.mark.parametrize("vocabulary", [5, 200_000])
def test_each_read_sees_its_own_row_and_each_prefix_is_packed_once(monkeypatch, vocabulary, all_shared):
    if all_shared:
        share_every_prefix(monkeypatch)
    for seed in range(100):
        rows = tree_rows(seed, vocabulary=vocabulary)
        packing = pack(rows, [one.predictors for one in rows])
        expected = [one.tokens[: read + 1].tolist() for one in rows for read in one.predictors]
        assert [history(packing, place) for place in packing.reads] == expected
        assert packing.positions[packing.reads].tolist() == [len(tokens) - 1 for tokens in expected]
        assert 0 <= len(packing.tokens) - distinct_prefixes(rows) <= (0 if all_shared else 7 * len(rows))


def test_alternating_system_prompts_form_two_trees():
    rows = [row([1, 1, 5], [7, 0]), row([2, 2, 5], [7, 0]), row([1, 1, 6], [7, 0]), row([1, 1, 6], [8, 0])]
    packing = pack(rows, [one.predictors for one in rows])
    assert packing.tokens.tolist() == [1, 1, 5, 7, 6, 7, 8, 2, 2, 5, 7]
    assert [span.places.start for span in packing.spans] == [0, 2, 4, 5, 6, 7]
    assert [span.parent for span in packing.spans] == [None, 0, 0, 2, 2, None]
    assert packing.reads.tolist() == [2, 3, 9, 10, 4, 5, 4, 6]


@pytest.mark.parametrize(("common", "tokens"), [(7, 3 + 2 * 8), (8, 3 + 8 + 2)])
def test_samples_share_their_first_tokens_only_if_those_are_worth_a_fork(common, tokens):
    rows = [row([3, 4, 5], [6] * common + [last, 0]) for last in (7, 8)]
    assert len(pack(rows, [one.predictors for one in rows]).tokens) == tokens


def test_the_turns_of_one_conversation_are_one_span():
    rows = [row(range(3, 3 + length), [3 + length]) for length in (9, 2, 5)]
    packing = pack(rows, [one.predictors for one in rows])
    assert packing.spans == (Span(range(9)),) and np.array_equal(packing.reads, [8, 1, 4])
