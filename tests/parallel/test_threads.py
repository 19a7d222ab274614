import pytest
import torch

from chatflow.parallel.threads import sharing_threads


@pytest.mark.parametrize(("processes", "share"), [(1, 6), (2, 3), (4, 1), (9, 1)])
def test_a_process_has_its_share_of_the_threads_and_gets_all_back_after_an_error(request, processes, share):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(6)
    with pytest.raises(KeyError), sharing_threads(processes):
        assert torch.get_num_threads() == share
        raise KeyError
    assert torch.get_num_threads() == 6
