"""`ray job submit` against a real head without GPUs, and two nodes with a made-up GPU each."""

import json
import os
import re
import shlex
import shutil
import textwrap
from itertools import takewhile

import pytest
import torch

import chatflow as cf
from chatflow.deploy.kuberay import rayjob
from chatflow.runtime.ray.cluster import connect
from scripts.harness.head import running_head
from scripts.harness.runs import assert_same_run, metrics, samples
from tests.rayjob import lay_out

pytestmark = pytest.mark.ray

FLOW = """
    import os
    import ray
    import torch
    import chatflow as cf
    import chatflow.runtime.gpus
    import chatflow.runtime.ray.pools
    from chatflow import losses, ops
    from neighbour import SCALE

    if "CHATFLOW_TEST_HEAD" in os.environ:  # its GPUs are made up, so the CPU stands in for them
        chatflow.runtime.gpus.require_gpu = lambda: torch.device("cpu")
        chatflow.runtime.ray.pools.gpu_memory = lambda: 80 * 10**9 if os.environ["CUDA_VISIBLE_DEVICES"] else None

    def whereabouts():
        node = ray.get_runtime_context().get_node_id() if ray.is_initialized() else None
        return [node, os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("SHARED"), os.environ.get("OWN")]

    class Probe(cf.Role):
        @cf.method
        def where(self, seqs):
            return [whereabouts()] * len(seqs)

        @cf.method
        def budget(self, seqs):
            return [self.run_config.models["actor"].micro_batch_tokens] * len(seqs)

    @cf.op(scope="row")
    def scale(score):
        return SCALE * score, whereabouts()

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=3)
        score, op_worker = scale(models.reward.score(seqs))
        models.actor.train(losses.clip, seqs, advantages=ops.group_advantages(score), old=seqs.logprobs)
        return {"rank": models.probe.where(seqs), "op_worker": op_worker, "budget": models.probe.budget(seqs)}
"""
SHAPED = """
    import chatflow as cf
    from chatflow import losses

    seen = []

    @cf.op(scope="row")
    def shaped(score):
        seen.append(score)
        return score - sum(seen) / len(seen)

    def flow(models, batch):
        seqs = models.actor.generate(batch, n=2)
        models.actor.train(losses.clip, seqs, advantages=shaped(models.reward.score(seqs)), old=seqs.logprobs)
"""
SCRIPT = """
    import sys, time
    import chatflow as cf

    @cf.op(scope="batch")
    def pause(prompts):
        time.sleep(0.2)
        cf.log("prompts", len(prompts))

    config = {"steps": int(sys.argv[2]), "output_dir": sys.argv[1], "data": {"train": "prompts.jsonl"}, "models": {}}
    cf.run(config | {"checkpoint": {"every": 1000}}, compute_flow=lambda models, batch: pause(batch.prompt))
"""


@pytest.fixture(scope="module")
def head():
    with running_head() as head:
        head.add_node(num_cpus=1, num_gpus=1)
        yield head


@pytest.fixture
def project(shelf, tmp_path):
    folder = shutil.copytree(shelf.folder, tmp_path / "project")
    (folder / "flow.py").write_text(textwrap.dedent(FLOW))
    (folder / "neighbour.py").write_text("SCALE = 2")
    (folder / "script.py").write_text(textwrap.dedent(SCRIPT))
    models = {
        "ref": None,
        "probe": {"role": "flow.py:Probe", "pool": "main", "env": {"SHARED": "model", "OWN": "own"}},
    }
    config = shelf.grpo("run", compute_flow="flow.py:flow", params=None, models=models, pools={"main": {"devices": 2}})
    (folder / "config.yaml").write_text(json.dumps(config).replace(f"{shelf.folder}/", "./"))
    return folder


def output_of(job, status=0):
    output = job.communicate(timeout=400)[0]
    assert job.returncode == status, output
    return output


def test_a_job_spans_two_nodes_one_of_which_joins_late(head, project, tmp_path):
    env = ["--runtime-env-json", json.dumps({"env_vars": {"SHARED": "job"}})]
    job = head.submit(project, "chatflow", "run", "config.yaml", f"output_dir={tmp_path}/ray", options=env)
    before = list(
        takewhile(lambda line: "the run needs 2 GPUs (main: 2), and the cluster has 1" not in line, job.stdout)
    )
    assert job.poll() is None, "".join(before)
    head.add_node(num_cpus=1, num_gpus=1)
    cf.run(project / "config.yaml", overrides=[f"output_dir={tmp_path}/local"], local=True)
    assert "On GPUs of 80.0 GB, actor has micro_batch_tokens 16384" in output_of(job)
    assert {row["budget"] for row in samples(tmp_path / "ray")} == {16384}

    assert_same_run(tmp_path / "ray", tmp_path / "local", project / "lm")
    ranks = {tuple(row["rank"]) for row in samples(tmp_path / "ray")}
    assert len({node for node, *_ in ranks}) == 2
    assert {tuple(rest) for _, *rest in ranks} == {("0", "job", "own")}
    assert {row["op_worker"][1] for row in samples(tmp_path / "ray")} == {""}
    assert {row["op_worker"][0] for row in samples(tmp_path / "ray")}.isdisjoint(node for node, *_ in ranks)


def test_two_jobs_share_the_cluster_and_a_stopped_one_resumes(head, project, tmp_path):
    run = tmp_path / "stopped"
    stopped = head.submit(project, "python", "script.py", str(run), "500", options=["--submission-id=long"])
    other = head.submit(project, "python", "script.py", str(tmp_path / "other"), "20")
    assert any(line.startswith("step 2/") for line in stopped.stdout)
    head.ray("job", "stop", f"--address=http://127.0.0.1:{head.jobs_port}", "long", check=True)
    stopped.communicate(timeout=60)
    output_of(other)
    assert [row["pause/prompts"] for row in metrics(tmp_path / "other")] == [8] * 20

    (checkpoint,) = os.listdir(run / "checkpoints")
    last = int(checkpoint.removeprefix("step-"))
    assert f"Resuming after step {last}" in output_of(
        head.submit(project, "python", "script.py", str(run), str(last + 1))
    )
    assert [row["step"] for row in metrics(run)] == list(range(1, last + 2))


def test_an_output_dir_inside_the_jobs_temporary_folder_is_refused(head, project):
    output = output_of(head.submit(project, "python", "script.py", "runs/lost", "1"), status=1)
    assert "inside the Ray job's temporary copy" in output


def test_verify_runs_as_a_job_with_its_reference_on_a_node(head, project, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (project / "shaped.py").write_text(textwrap.dedent(SHAPED))
    changes = [f"output_dir={shared}/run", "compute_flow=shaped.py:flow", "pools.main.devices=1", "device=cpu"]
    output = output_of(head.submit(project, "chatflow", "verify", "config.yaml", *changes), status=1)
    assert "shaped is the first node that differs" in output
    assert re.search(r"actor.train .* agrees", output) and not list(shared.iterdir())


def test_the_kuberay_entrypoint_runs_on_a_head(head, shelf, project, tmp_path):
    overrides = [f"models.actor.path={shelf.lm}", "pools.main.devices=1", "steps=1"]
    manifest, _ = rayjob(project / "config.yaml", overrides, image="chatflow")
    (tmp_path / "empty").mkdir()
    output = output_of(head.submit(tmp_path / "empty", *shlex.split(lay_out(manifest, tmp_path / "pod"))))
    assert "no node of this cluster has the label ray.io/node-group" in output
    (run,) = (tmp_path / "pod").rglob("metrics.jsonl")
    assert [row["step"] for row in metrics(run.parent)] == [1]


def test_a_job_servers_address_is_refused_with_advice(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:9")
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with pytest.raises(cf.Refused, match="ray job submit"), connect(1):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that has no GPU")
def test_a_gpu_that_ray_offers_and_torch_cannot_use_is_refused(head, project, tmp_path):
    overrides = ["compute_flow=grpo", "params.kl_coef=0", "models.probe.role=policy", "models.probe.path=./lm"]
    command = ["chatflow", "run", "config.yaml", f"output_dir={tmp_path}/run", "pools.main.devices=1", *overrides]
    output = output_of(head.submit(project, *command), status=1)
    assert f"torch {torch.__version__}, built" in output and "or set device: cpu" in output
    assert not (tmp_path / "run/metrics.jsonl").exists()
