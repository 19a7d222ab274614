import itertools

import torch

from scripts.harness.ranks import run_ranks

PLACES = list(itertools.product(range(2), repeat=3))  # of each rank: its replica, its share of tokens, its tensor part
DIFFERING = {"data": [0], "expert": [0], "context": [1], "expert_data": [1], "tensor": [2], "model": [2]}
DIFFERING |= {"model_cpu": [2], "copies": [0, 1], "replica": [1, 2], "pipeline": []}


def met_along_each_axis(mesh):
    return {name: getattr(mesh, name).gather(torch.tensor(mesh.rank)).tolist() for name in DIFFERING}


def test_an_axis_joins_the_ranks_that_differ_only_along_it():
    for own, met in zip(PLACES, run_ranks(met_along_each_axis, 8, tp=2, cp=2, ep=2), strict=True):
        for name, free in DIFFERING.items():
            same = [rank for rank, at in enumerate(PLACES) if all(at[i] == own[i] for i in range(3) if i not in free)]
            assert met[name] == same, name
