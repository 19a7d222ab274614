"""How vLLM's process gets weights from its own worker, which parts it reads, and when it sleeps without them."""

import shutil
from pathlib import Path

import pytest
import torch

import chatflow as cf
from chatflow.parallel.parts import Region
from chatflow.records.errors import ProcessDied, RunFailed
from chatflow.rollout.request import SamplingParams
from chatflow.rollout.vllm.arguments import vllm_arguments
from chatflow.rollout.vllm.child import PYTHON, ChildProcess, Peer
from chatflow.rollout.vllm.engine import VllmEngine
from chatflow.rollout.vllm.reads import parts_read
from tests.engines import requests, through_one_buffer, vllm_config
from tests.waiting import wait_until


@pytest.fixture
def stand_in(tmp_path):
    shutil.copy(Path(__file__).with_name("vllm_stand_in.py"), tmp_path / "vllm.py")
    return {PYTHON: "", "PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_part_is_what_a_loader_reads_and_anything_unclear_is_sent_whole(mode):
    loaders = {
        "columns": lambda weight: torch.empty(4, 3).copy_(weight.narrow(1, 3, 3)),
        "later": lambda weight: weight.T.to(torch.float32)[:2],  # as vLLM keeps a tensor until its layer has come
        "twice": lambda weight: [half[1].clone() for half in weight.chunk(2)],
        "all": lambda weight: weight.T.contiguous()[:2].clone(),
        "as bytes": lambda weight: weight[0].view(torch.uint8).clone(),
        "unseen": lambda weight: None,
    }

    def load(weights):
        with mode():
            {name: loaders[name](weight) for name, weight in weights}["later"].sum()

    shape = torch.Size([4, 6])
    assert parts_read(load, dict.fromkeys(loaders, shape), torch.float32, torch.device("cpu")) == {
        ("columns", shape): (Region((4, 3), (6, 1), 3),),
        ("later", shape): (Region((2, 4), (1, 6), 0),),
        ("twice", shape): (Region((6,), (1,), 6), Region((6,), (1,), 18)),
    }


class Damaging(VllmEngine):
    """It records which buffer each chunk goes through, and the third chunk is damaged while vLLM copies it."""

    places = ()

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._child.ask = self._ask

    def _ask(self, message):
        if message and message[0] in ("device", "host"):
            self.places += (message[0],)
            if len(self.places) == 3:
                self._device_buffer[3] ^= 0x40
                answer = ChildProcess.ask(self._child, message)
                self._device_buffer[3] ^= 0x40
                return answer
        return ChildProcess.ask(self._child, message)


def test_a_damaged_chunk_comes_again_through_the_host_and_released_weights_never_sample(shelf, stand_in, caplog):
    config = vllm_config(shelf.lm)
    arguments = vllm_arguments(config, config.models["actor"], "cpu", 1)
    engine = Damaging(arguments, key="k", peer=Peer(), env=stand_in, on_progress=int, bucket_bytes=4096)
    engine.load_weights(through_one_buffer(shelf.lm))
    assert engine.places[:3] == ("device",) * 3 and set(engine.places[3:]) == {"host"}
    assert caplog.text.count("the checksum of what arrived differs") == 1
    total = sum(float(weight.sum()) for _, weight in through_one_buffer(shelf.lm))
    assert engine.sample(requests([4], 1), SamplingParams(1, 1.0))[0].logprobs[0] == pytest.approx(-abs(total))

    engine.release_weights()
    engine.sleep()
    with pytest.raises(RunFailed, match="gave up its weights for a sync that did not come"):
        engine.sample(requests([4], 1), SamplingParams(1, 1.0))


def test_vllm_sleeps_without_its_weights_only_before_a_sync(shelf, tmp_path, stand_in, capfd):
    """The stand-in says at which level it sleeps, and after level 2 gives log-probs of NaN until it has new weights."""

    def flow(models, batch):
        first = models.actor.generate(batch)
        second = models.actor.generate(batch, prompt=ignoring(first.prompt, models.actor.logprobs(first)))
        models.actor.train(cf.losses.nll, second)

    call = {"generate": {"engine": "vllm"}}
    actor = shelf.policy(optimizer={"lr": 0.01}, calls=call, env=stand_in | {"VLLM_LOGGING_LEVEL": "WARNING"})
    config = shelf.grpo(tmp_path / "run", params=None, steps=3) | {"models": {"actor": actor}}
    cf.run(config, flow, local=True)
    levels = [line[-1] for line in capfd.readouterr().err.splitlines() if line.startswith("asleep at level")]
    assert "".join(levels) == "1" + "12" * 3


@cf.op(scope="row")
def ignoring(prompts, _):
    return prompts


def test_a_process_that_was_killed_while_idle_is_noticed_before_it_is_sent_weights(shelf, stand_in):
    config = vllm_config(shelf.lm)
    arguments = vllm_arguments(config, config.models["actor"], "cpu", 1)
    engine = VllmEngine(arguments, key="k", peer=Peer(), env=stand_in, on_progress=int)
    engine.check_alive()
    engine._child._process.kill()
    wait_until(lambda: engine._child._process.poll() is not None)
    with pytest.raises(ProcessDied, match="ended with status -9"):
        engine.check_alive()
