"""Each rank's shard of a weight, against slices of the whole weight."""

import pytest
import torch

from chatflow.parallel.cuts import Cut, Section
from chatflow.parallel.mesh import Axis
from chatflow.storage.pieces import views_of_span, whole_box, within


def cuts(ranks, dimension, *sections):
    sections = tuple(Section(*each) for each in sections)
    return [Cut(dimension, sections, Axis(tuple(range(ranks)), index)) for index in range(ranks)]


@pytest.mark.parametrize(
    ("sections", "shards", "counted"),
    [
        ([(5, 5)], [[0, 1], [2, 3, 4]], [0, 1]),
        ([(6, 3)], [[0, 1], [2, 3, 4, 5]], [0, 1]),
        ([(4, 2), (2, 2)], [[0, 1, 4], [2, 3, 5]], [0, 1]),
        ([(4, 2)], [[0, 1], [0, 1], [2, 3], [2, 3]], [0, 2]),
    ],
    ids=["uneven", "whole-units", "fused", "repeated"],
)
def test_a_rank_takes_whole_units_of_each_section(sections, shards, counted):
    ranks = cuts(len(shards), 0, *sections)
    assert [cut.take(torch.arange(cut.length)).tolist() for cut in ranks] == shards
    assert [index for index, cut in enumerate(ranks) if cut.is_first_copy] == counted


@pytest.mark.parametrize("dimension", range(3))
def test_any_span_of_a_fused_shard_is_located_in_the_whole_weight(dimension):
    whole = torch.arange(60).view(10, 2, 3).movedim(0, dimension).contiguous()
    for cut in cuts(2, dimension, (4, 2), (6, 3)):
        shard = cut.take(whole)
        for start in range(0, shard.numel(), 5):
            for stop in range(start + 1, shard.numel() + 1, 3):
                pieces = views_of_span(whole_box(shard.shape), start, shard.flatten()[start:stop])
                located = [each for piece in pieces for each in cut.locate(*piece)]
                assert sum(values.numel() for _, values in located) == stop - start
                assert all(torch.equal(whole[within(box, whole_box(whole.shape))], values) for box, values in located)
