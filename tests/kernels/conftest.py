import pytest
import torch

from tests.kernels.without_gpu import interpreter


@pytest.fixture(scope="session")
def interpreted():
    with interpreter() as call:
        yield call


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    """`run(function, *args)` runs kernels in Triton's interpreter or on a GPU. Arguments and results are on the CPU."""
    if request.param == "interpreter":
        return request.getfixturevalue("interpreted")
    return lambda function, *args: moved(function(*moved(args, "cuda")), "cpu")


def moved(tree, device):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)
