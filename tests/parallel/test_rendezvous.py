import errno
import os
import signal
import socket
import sys
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from chatflow.parallel.rendezvous import Rendezvous, default_device, join, local_mesh
from scripts.harness.ranks import RankFailed, run_groups, run_ranks

CPU = torch.device("cpu")


def listening():
    sockets = psutil.Process().net_connections()
    return {connection.laddr for connection in sockets if connection.status == psutil.CONN_LISTEN}


def meet(mesh):
    mesh.barrier()
    on_device = torch.ones(1, device=mesh.device)
    dist.all_reduce(on_device)
    return {
        "place": (mesh.rank, mesh.size, mesh.dp_rank, mesh.dp_size, on_device.item()),
        "sum": mesh.sum([mesh.rank + 1, 2**40 + 1]),
        "max": mesh.max([mesh.rank, -1 - mesh.rank]),
        "nothing": mesh.sum([]),
        "hosts": {address.ip for address in listening()},
    }


def test_groups_that_start_at_once_keep_apart_and_listen_on_the_loopback_only():
    sizes = [2, 3, 2, 2, 1]
    for size, ranks in zip(sizes, run_groups(meet, sizes), strict=True):
        for rank, seen in enumerate(ranks):
            assert seen == {
                "place": (rank, size, rank, size, size),
                "sum": [size * (size + 1) / 2, size * (2**40 + 1)],
                "max": [size - 1, -1],
                "nothing": [],
                "hosts": {"127.0.0.1"},
            }


def test_the_port_is_held_from_the_moment_it_is_chosen_until_it_is_dropped():
    rendezvous = Rendezvous.open("127.0.0.1", 2, 5)
    address = rendezvous.address
    assert address in listening()
    with socket.socket() as rival, pytest.raises(OSError) as error:
        rival.bind(address)
    assert error.value.errno == errno.EADDRINUSE
    del rendezvous
    assert address not in listening()


def join_alone(mesh):
    dist.destroy_process_group()
    rendezvous = Rendezvous.open("127.0.0.1", 2, 0.3)
    with pytest.raises(RuntimeError, match="timeout") as error:
        join(rendezvous.address, 0, 2, device=CPU, timeout_seconds=0.3, rendezvous=rendezvous)
    return str(error.value)


def test_a_rank_that_never_comes_ends_the_wait_at_the_timeout():
    assert "300ms" in run_ranks(join_alone, 1)[0]


def start_locally(mesh):
    dist.destroy_process_group()
    os.environ["GLOO_SOCKET_IFNAME"] = "the-users-own"
    before = dict(os.environ), sys.excepthook, listening()
    meshes = [local_mesh(CPU), local_mesh(CPU)]
    assert (dict(os.environ), sys.excepthook) == before[:2]
    return [each.sum([1.5]) for each in meshes], {address.ip for address in listening() - before[2]}


def test_local_meshes_leave_the_process_as_it_was_and_stay_on_the_loopback():
    [(sums, hosts)] = run_ranks(start_locally, 1)
    assert sums == [[1.5], [1.5]]
    assert hosts <= {"127.0.0.1"}


def start_on_a_made_up_gpu(mesh, host):
    """What torch is asked for. Nothing is sent to `host`, whose route is made up too."""
    dist.destroy_process_group()
    os.environ.pop("NCCL_SOCKET_IFNAME", None)
    asked, gpu = [], torch.device("cuda", 0)

    def start(backend, **options):
        asked.append((backend, options.get("device_id"), os.environ.get("NCCL_SOCKET_IFNAME")))

    with mock.patch.object(dist, "init_process_group", start), mock.patch.object(torch.cuda, "set_device"):
        if host is None:
            local_mesh(gpu)
        else:
            with mock.patch.object(socket, "socket") as route:
                route().__enter__().getsockname.return_value = (host, 0)
                join((host, 1), 0, 1, device=gpu, timeout_seconds=1)
    return asked, os.environ.get("NCCL_SOCKET_IFNAME")


@pytest.mark.parametrize(("host", "interface"), [(None, "lo"), ("127.0.0.1", "lo"), ("192.0.2.1", None)])
def test_one_gpu_runs_on_nccl_and_on_the_loopback_unless_it_is_in_a_cluster(host, interface):
    [(asked, left)] = run_ranks(start_on_a_made_up_gpu, 1, host)
    assert asked == [("cpu:gloo,cuda:nccl", torch.device("cuda", 0), interface)]
    assert left is None


@pytest.mark.parametrize(("available", "expected"), [(True, "cuda:0"), (False, "cpu")])
def test_the_default_device_is_the_visible_gpu_if_there_is_one(monkeypatch, available, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    assert default_device() == torch.device(expected)


def misbehave(mesh, how):
    if mesh.rank == 1:
        if how == "raises":
            raise ValueError("the cause")
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        signal.pause()


@pytest.mark.parametrize(
    ("how", "timeout", "message"),
    [
        ("raises", 60, "(?s)rank 1 .* raised.*the cause"),
        ("dies", 60, "rank 1 .* died"),
        ("hangs", 1, "within 1 s from .*rank 1"),
    ],
)
def test_a_failing_rank_fails_the_test_that_started_it(how, timeout, message):
    with pytest.raises(RankFailed, match=message):
        run_ranks(misbehave, 2, how, timeout=timeout)
