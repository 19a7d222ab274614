"""Syncs between worker groups, with the bytes of each leg counted. On CPUs, gloo and shared memory carry them."""

import logging
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from chatflow.flow.call import Call, running
from chatflow.flow.role import RankContext
from chatflow.parallel import direct, shared_buffer
from chatflow.parallel.links import Link
from chatflow.parallel.rendezvous import Rendezvous
from chatflow.records.groups import GroupId
from chatflow.roles.policy import Policy
from chatflow.rollout.request import SamplingParams
from chatflow.rollout.vllm.child import PYTHON, ChildProcess
from chatflow.runtime import weight_sync
from chatflow.runtime.failures import describe_failure
from chatflow.runtime.messages import Program
from chatflow.runtime.weight_sync import Connections, Wiring
from chatflow.runtime.worker import Worker
from chatflow.schedule.placement import WorkerGroupSpec
from chatflow.schedule.routes import plan_routes
from scripts.harness.driven_roles import DrivenRole
from scripts.harness.families import save_family
from scripts.harness.ranks import needs_gpus, run_groups
from tests.engines import gap, needs_vllm, requests, save_lm, vllm_config
from tests.models.reference import plain_lm

SECONDS, BUCKET = 600, 2**16  # some weights share a bucket, and some are larger than one
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4, "tie_word_embeddings": False}
SENDER, RECEIVER = GroupId("sender"), GroupId("receiver")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """The receivers start from the first, and are sent the second."""
    return [save_lm(tmp_path_factory.mktemp("lm"), "qwen2", seed, **SIZES) for seed in range(2)]


@pytest.fixture
def address():
    rendezvous = Rendezvous.open("127.0.0.1", 1, SECONDS)
    yield rendezvous.address


def weights_of(path):
    return {name: weight.detach() for name, weight in plain_lm(path).named_parameters()}


def size_of(path):
    return sum(weight.nbytes for weight in weights_of(path).values())


def wiring_for(senders, receivers, replica_size, name="test"):
    """`senders` and `receivers` are the devices of each group's ranks."""
    routes = plan_routes(*([("node", str(device)) for device in each] for each in (senders, receivers)), replica_size)
    return Wiring(name, routes, SECONDS, replica_size > 1)


class Rank:
    """A worker around a role. It counts the bytes that leave it, by leg, and can damage them on their way."""

    def __init__(self, role, address):
        self.worker = Worker(Program(role.run_config, {}, print), None, role.mesh, lambda: None)
        self.worker.role, self.address, self.connections = role, address, Connections(role.mesh)
        self.legs, self.warnings, self.damaged_bucket, self.buckets = Counter(), [], None, 0
        logging.getLogger("chatflow").addFilter(lambda record: self.warnings.append(record.getMessage()))
        weight_sync.BUCKET_BYTES = direct.BUCKET_BYTES = BUCKET
        broadcast, hand_over, send_bucket = Link.broadcast, direct.DirectSender._hand_over, weight_sync.send_bucket
        to_child, self.leg = ChildProcess.send, "network"

        def counted_broadcast(link, data):
            broadcast(link, self.carry(self.leg, data, link._size - 1) if self.sends and len(data) > 1 else data)

        def counted_plain(link, bucket):
            self.leg = "plain"
            send_bucket(link, bucket)
            self.leg = "network"

        def counted_to_child(child, message):
            if isinstance(message, tuple) and isinstance(message[0], list):  # a bucket's entries, and its size
                self.legs["worker to vLLM"] += message[1]
            to_child(child, message)

        Link.broadcast, weight_sync.send_bucket, ChildProcess.send = counted_broadcast, counted_plain, counted_to_child
        direct.DirectSender._hand_over = lambda end, data, buffer: hand_over(end, self.carry("shared", data, 1), buffer)

    def carry(self, leg, data, receivers):
        self.legs[leg] += len(data) * receivers
        self.buckets += leg != "plain"
        if leg != "plain" and self.buckets == self.damaged_bucket:
            data = data.clone()
            data[3] ^= 0x10
        return data

    def sync(self, wiring, mix=None):
        """Sends, or with a `mix` receives. Returns the bytes of each leg."""
        self.legs, self.sends = Counter(), mix is None
        with running(Call("sync", 1)):
            if self.sends:
                self.worker.send_weights(self.connections.to(RECEIVER, wiring, self.address))
            else:
                self.worker.receive_weights(self.connections.coming_from(SENDER, wiring, self.address), mix)
        return self.legs


def send(mesh, paths, address, wirings, *, damaged_bucket=None, **_):
    rank = Rank(DrivenRole(mesh, "policy", paths[1]).role, address)
    rank.damaged_bucket = damaged_bucket if mesh.rank == 0 else None
    return [rank.sync(wiring) for wiring in wirings], rank.warnings


def receive(mesh, paths, address, wirings, *, mix=1.0, fault=None, **_):
    model = DrivenRole(mesh, "policy", paths[0])
    rank, seen = Rank(model.role, address), []
    if fault and mesh.rank == mesh.size - 1:
        fault(model.role)
    for wiring in wirings:
        rank.sync(wiring, mix)
        seen.append(model.weights())
    return seen


def run(paths, address, senders, receivers, tp=1, pp=1, syncs=2, target=receive, wirings=None, **settings):
    """The bytes of each sync by leg, the senders' warnings, and what each receiving rank returned."""
    wirings = wirings or [wiring_for(senders, receivers, tp * pp)] * syncs
    sizes, layouts = [len(senders), len(receivers)], {"tp": [len(senders), tp], "pp": [1, pp]}
    sent, received = run_groups([send, target], sizes, paths, address, wirings, timeout=SECONDS, **layouts, **settings)
    legs = [sum(each, Counter()) for each in zip(*(legs for legs, _ in sent), strict=True)]
    return legs, [warning for _, warnings in sent for warning in warnings], received


@pytest.mark.parametrize(
    ("senders", "receivers", "tp", "pp", "legs"),
    [
        ([0], [1, 2, 3, 4], 2, 1, {"network"}),
        ([0, 1], [0, 1, 2, 3], 4, 1, {"shared", "network"}),
        ([0, 1], [2, 3, 4, 5], 2, 2, {"network"}),
    ],
)
def test_the_models_size_enters_each_replica_once(paths, address, senders, receivers, tp, pp, legs):
    sent, warnings, received = run(paths, address, senders, receivers, tp, pp)
    replicas = len(receivers) // (tp * pp)
    for counts in sent:
        print(f"tp {tp}, pp {pp}: {counts.total() / replicas / size_of(paths[1]):.3f} times the model")
        assert set(counts) == legs and 1 <= counts.total() / replicas / size_of(paths[1]) <= 1.1
    assert not warnings
    torch.testing.assert_close(received, [[weights_of(paths[1])] * 2] * len(receivers), rtol=0, atol=0)


def test_a_rank_that_holds_half_of_the_experts_is_sent_only_those(tmp_path, address):
    """The sender divides them too. An average would show a part that came from the wrong place, or not at all."""
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 256}
    paths = [save_family(tmp_path / str(seed), "qwen3_moe", seed, **sizes) for seed in range(2)]
    wiring = wiring_for([0, 1], [2, 3], WorkerGroupSpec(RECEIVER, ep=2).ranks_per_copy)
    sent, received = run_groups([send, receive], [2, 2], paths, address, [wiring], ep=2, mix=0.5)
    old, new = map(weights_of, paths)
    experts = sum(weight.nbytes for name, weight in new.items() if ".experts." in name)
    assert [legs.total() for (legs,), _ in sent] == [pytest.approx(size_of(paths[1]) - experts / 2, rel=0.01)] * 2
    expected = {name: old[name].lerp(new[name], 0.5) for name in old}
    torch.testing.assert_close(received, [[expected]] * 2, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("receivers", "leg"), [([0, 1], "shared"), ([2, 3], "network")])
def test_a_damaged_bucket_is_never_loaded_and_the_plain_path_takes_over(paths, address, receivers, leg):
    """An average would show a bucket that was loaded twice, too. A new wiring tries the direct path again."""
    wirings = [wiring_for([0, 1], receivers, 2, name) for name in ("old", "old", "new")]
    sent, (warning,), received = run(paths, address, [0, 1], receivers, 2, wirings=wirings, mix=0.5, damaged_bucket=3)
    assert "checksum of what arrived differs" in warning and "sync to receiver" in warning
    assert 0 < sent[0]["plain"] < size_of(paths[1]) <= sent[1]["plain"] and set(sent[2]) == {leg}
    old, new = map(weights_of, paths)
    expected = [{name: old[name].lerp(new[name], share) for name in old} for share in (0.5, 0.75, 0.875)]
    torch.testing.assert_close(received, [expected] * 2, rtol=0, atol=1e-6)


def unopenable(_):
    shared_buffer.Handle.open = lambda _: open("/proc/no such process")  # noqa: SIM115


def other_torch(_):
    direct.libraries = lambda _: "torch 1.0"


def plain_chosen(_):
    os.environ["CHATFLOW_DIRECT_SYNC"] = "0"


@pytest.mark.parametrize(
    ("fault", "reason"), [(unopenable, "FileNotFoundError"), (other_torch, "receiver torch 1.0"), (plain_chosen, None)]
)
def test_a_direct_path_that_cannot_be_set_up_leaves_the_plain_one(paths, address, fault, reason):
    sent, warnings, received = run(paths, address, [0], [0], fault=fault)
    assert [reason in warning for warning in warnings] == [True] * bool(reason)
    assert [set(legs) for legs in sent] == [{"plain"}] * 2
    torch.testing.assert_close(received, [[weights_of(paths[1])] * 2], rtol=0, atol=0)


class Centring(Policy):
    def load_weights(self, weights, mix=1.0):
        super().load_weights(((name, weight - weight.mean()) for name, weight in weights), mix)


def centring(role):
    role.__class__ = Centring


def test_a_users_own_load_weights_gets_whole_tensors(paths, address):
    _, warnings, ([seen], _) = run(paths, address, [0], [1, 2], 2, syncs=1, fault=centring)
    name = "model.layers.0.mlp.up_proj.weight"
    sent = weights_of(paths[1])[name]
    assert not warnings and torch.equal(seen[name].chunk(2)[1], (sent - sent.mean()).chunk(2)[1])


@pytest.fixture
def stand_in(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "rollout/vllm_stand_in.py", tmp_path / "vllm.py")
    return {PYTHON: "", "PYTHONPATH": str(tmp_path)}


def start_vllm(mesh, path, address, env):
    config = vllm_config(path, model={"env": env, "dtype": "float32", "kv_cache_tokens": 1024})
    policy = Policy(RankContext("actor", config, mesh, serves_generate=True))
    with running(Call("setup", 0)):
        policy.setup()
    return Rank(policy, address), policy.generator.engine


def receive_in_vllm(mesh, paths, address, wirings, *, env, **_):
    rank, engine = start_vllm(mesh, paths[0], address, env)
    seen = [(rank.sync(wiring, 1.0), engine.sample(requests(), SamplingParams(8, 1.0))) for wiring in wirings]
    engine.close()
    return seen


def test_a_rank_of_vllm_gets_what_its_loaders_read_in_its_own_process_or_else_everything(paths, address, stand_in):
    """The stand-in's log-prob is the sum of all that its rank has loaded. The first wiring damages a bucket."""
    wirings = [wiring_for([0], [0, 1], 2, name) for name in ("old", "old", "new", "new")]
    settings = {"target": receive_in_vllm, "env": stand_in, "damaged_bucket": 3, "wirings": wirings}
    sent, warnings, received = run(paths, address, [0], [0, 1], 2, **settings)
    assert len(warnings) == 1
    for rank, syncs in enumerate(received):
        total = sum(
            float((w.chunk(2, int("o_proj" in n or "down_proj" in n))[rank] if w.ndim > 1 else w).clone().sum())
            for n, w in weights_of(paths[1]).items()
        )
        assert [done[0].logprobs[0] for _, done in syncs] == pytest.approx([-abs(total)] * 4)
    assert sent[1]["plain"] == sum(syncs[1][0]["worker to vLLM"] for syncs in received) >= size_of(paths[1])
    assert all(set(legs) == {"shared", "network"} and legs.total() <= 1.1 * size_of(paths[1]) for legs in sent[2:])
    assert not any(legs for syncs in received for legs, _ in syncs[2:])


def send_and_leave(mesh, paths, address, wiring, **_):
    rank = Rank(role := DrivenRole(mesh, "policy", paths[1]).role, address)
    rank.sync(wiring)
    role.named_weights = lambda: (1 / 0 for _ in "x")
    with pytest.raises(ZeroDivisionError):
        rank.sync(wiring)
    rank.connections = None  # which closes its links


def receive_until_left(mesh, paths, address, wiring, env):
    rank, _ = start_vllm(mesh, paths[0], address, env)
    rank.sync(wiring, 1.0)
    with pytest.raises(RuntimeError, match="vLLM lost the sender") as caught:
        rank.sync(wiring, 1.0)
    return describe_failure(caught.value, "actor", None).kind


def test_a_sender_that_vllm_loses_counts_as_a_lost_peer(paths, address, stand_in):
    functions, wiring = [send_and_leave, receive_until_left], wiring_for([0], [1], 1)
    assert run_groups(functions, [1, 1], paths, address, wiring, env=stand_in)[1] == ["peer"]


def assert_vllm_samples_from_what_was_sent(paths, address, receivers, **settings):
    sent, warnings, received = run(
        paths, address, [0], receivers, len(receivers), target=receive_in_vllm, env={}, **settings
    )
    shares = [legs.total() / size_of(paths[1]) for legs in sent]
    worst = max(gap(paths[1], requests(), done, 1.0) for syncs in received for _, done in syncs)
    print(f"tp {len(receivers)}: {max(shares):.3f} times the model, largest log-prob difference {worst:.1e}")
    assert not warnings and max(shares) <= 1.1 and worst < 1e-3
    assert not any(legs for syncs in received for legs, _ in syncs)


@needs_vllm
@pytest.mark.parametrize(("arch", "tp"), [("qwen2", 2), ("llama", 4), ("qwen3_moe", 2)])
def test_the_models_size_enters_a_replica_of_real_vllm_once(tmp_path, address, arch, tp):
    experts = {"moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2} if "moe" in arch else {}
    sizes = SIZES | experts | {"intermediate_size": 256, "tie_word_embeddings": arch == "llama"}
    paths = [save_lm(tmp_path / str(seed), arch, seed, **sizes) for seed in range(2)]
    assert_vllm_samples_from_what_was_sent(paths, address, list(range(tp)))


ON_GPUS = pytest.mark.parametrize(
    ("receiver", "leg"),
    [pytest.param(0, "shared", marks=needs_gpus(1)), pytest.param(1, "network", marks=needs_gpus(2))],
)


@ON_GPUS
def test_weights_go_by_cuda_ipc_on_one_gpu_and_by_nccl_between_two(paths, address, receiver, leg):
    sent, warnings, received = run(paths, address, [0], [receiver], device="cuda", one_gpu=leg == "shared")
    assert not warnings and [set(legs) for legs in sent] == [{leg}] * 2
    torch.testing.assert_close(received, [[weights_of(paths[1])] * 2], rtol=0, atol=0)


@needs_vllm
@ON_GPUS
def test_weights_go_straight_into_vllm_on_a_gpu(paths, address, receiver, leg):
    assert_vllm_samples_from_what_was_sent(paths, address, [receiver], device="cuda", one_gpu=leg == "shared")
