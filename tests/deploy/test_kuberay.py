import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pyarrow.parquet
import pytest
import yaml

from chatflow.cli.main import main
from chatflow.config.load import load_config
from chatflow.deploy.kuberay import rayjob
from chatflow.records.errors import Refused
from tests.rayjob import lay_out, pod_specs

pytestmark = pytest.mark.needs("ray")

IMAGE = "example.com/team/chatflow:1"
PROJECT = {
    "config.yaml": """
compute_flow: flow.py:flow
steps: 2
output_dir: runs/My Run_1
data: {train: ../data/prompts.jsonl}
pools: {main: {devices: 16}, Gen_Pool: {devices: 3}}
models:
  actor: {role: policy, path: owner/model, optimizer: {lr: 1e-5}, parallel: {tp: 2}}
  ref: {role: policy, path: owner/model, pool: Gen_Pool}
  reward: {role: reward, functions: ["rewards.py:brevity"]}
""",
    "flow.py": """
import words
from chatflow.algorithms import grpo

def flow(models, batch, note=""):
    return grpo.compute_flow(models, batch)

def seven(_):
    from tools.inner import N
    return N
""",
    "rewards.py": "from words import COUNT\n\ndef brevity(completions):\n    return COUNT\n",
    "words.py": "COUNT = 3\n",
    "unused.py": "",
    "tools/__init__.py": "",
    "tools/inner.py": "from . import deep\nN = deep.N\n",
    "tools/deep.py": "N = 7\n",
    "../data/prompts.jsonl": '{"prompt": "é $(HOME) \u2028 "}\r\n',
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "user [1]/project"
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    for name in ("words", "tools", "tools.inner", "tools.deep"):
        sys.modules.pop(name, None)


def manifest(*overrides, **options):
    return rayjob(Path("config.yaml"), overrides, **{"image": IMAGE, **options})


def cluster(text):
    return list(yaml.safe_load_all(text))[1]["spec"]["rayClusterSpec"]


def config_in_pod(text, tmp_path, **options):
    program, command, path = shlex.split(lay_out(text, tmp_path / "pod"))
    assert (program, command) == ("chatflow", "run")
    return load_config(path, **options)


def test_the_pod_has_the_code_its_neighbours_and_the_data(project, tmp_path):
    text, _ = manifest(volume_claim="shared")
    shutil.rmtree(project.parent)
    os.chdir(tmp_path)
    config = config_in_pod(text, tmp_path)
    code = "import sys; from chatflow.config.source import load_object\n"
    code += "print([load_object(reference, '')([]) for reference in sys.argv[1:]])"
    references = [config.compute_flow.replace(":flow", ":seven"), config.models["reward"].functions[0].function]
    assert subprocess.check_output([sys.executable, "-c", code, *references], text=True) == "[7, 3]\n"
    assert Path(config.data.train[0].path).read_bytes() == PROJECT["../data/prompts.jsonl"].encode()
    assert config.output_dir == f"{tmp_path}/pod/mnt/chatflow/runs/My Run_1"
    assert config.models["actor"].path == "owner/model"
    assert "unused" not in text and str(tmp_path) not in text


@pytest.mark.parametrize("command", ["['python', 'agents/main.py']", "'python -u agents/main.py --fast'"])
def test_the_script_of_a_command_travels_with_what_it_imports(project, tmp_path, command):
    (project / "agents").mkdir()
    (project / "agents/main.py").write_text("from steps import REWARD\nprint(REWARD)\n")
    (project / "agents/steps.py").write_text("REWARD = 5\n")
    (project / "words.py").write_text(f"import chatflow as cf\nCOUNT = cf.Command({command})\n")
    text, warnings = manifest()
    assert not [warning for warning in warnings if "main.py" in warning]
    shutil.rmtree(project.parent)
    os.chdir(tmp_path)
    folder = Path(config_in_pod(text, tmp_path).compute_flow).parent
    assert subprocess.check_output([sys.executable, "agents/main.py"], cwd=folder, text=True) == "5\n"


def test_a_job_that_needs_the_sandbox_is_told_that_the_pods_forbid_it(project):
    def warned(*overrides):
        return [warning for warning in manifest(*overrides)[1] if "hostUsers: false" in warning]

    assert not warned()
    (warning,) = warned("models.reward.functions=code", "data.train=/mnt/chatflow/tasks.jsonl")
    assert warning.startswith("models.reward.functions: the code reward")
    (project / "words.py").write_text("import chatflow as cf\nCOUNT = lambda: cf.Sandbox()\n")
    (warning,) = warned()
    assert "words.py uses cf.Sandbox" in warning


def test_globs_folders_and_binary_files_travel(project, tmp_path, monkeypatch):
    for name in ("parts/a/1.parquet", "parts/a/2.parquet", "held out/test.parquet"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.table({"prompt": [name]}), project / name)
    monkeypatch.setitem(sys.modules, "datasets", None)  # the image has it, and reads the folder
    config = config_in_pod(manifest("data.train=parts/*/*.parquet", "data.eval=held out")[0], tmp_path)
    files = tmp_path / "pod/etc/chatflow/files"
    assert config.data.train[0].path == f"{files}/parts/*/*.parquet"
    assert (files / "parts/a/2.parquet").read_bytes() == (project / "parts/a/2.parquet").read_bytes()
    assert os.listdir(config.data.eval[0].path) == ["test.parquet"]


def test_the_cluster_is_sized_from_the_pools(project):
    spec = cluster(manifest(devices_per_node=6)[0])
    pods = [group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]
    gpus = [pod["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") for pod in pods]
    assert gpus == [None, 4, 3] and [group["replicas"] for group in spec["workerGroupSpecs"]] == [4, 1]
    assert spec["headGroupSpec"]["rayStartParams"].items() >= {"num-cpus": "0", "num-gpus": "0"}.items()
    assert [group["groupName"] for group in spec["workerGroupSpecs"]] == ["main-0", "gen-pool-1"]
    for pod in pods:
        (container,) = pod["containers"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        assert container["volumeMounts"] == pods[0]["containers"][0]["volumeMounts"]
        assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory"}
        assert mounted["/mnt/chatflow"]["persistentVolumeClaim"] == {"claimName": "chatflow"}
        assert mounted["/etc/chatflow/config.yaml"]["configMap"] == {"name": "chatflow-my-run-1-files"}
        assert container["env"][0]["valueFrom"]["secretKeyRef"]["name"] == "hf-token"


def test_a_default_pool_is_fixed_at_one_node(project, tmp_path):
    text, _ = manifest("pools={}", "models.ref.pool=null", devices_per_node=4, cpu=True)
    assert config_in_pod(text, tmp_path).pools["main"].devices == 4
    assert cluster(text)["workerGroupSpecs"][0]["rayStartParams"]["num-cpus"] == "4"  # a device takes one
    assert [group["replicas"] for group in cluster(text)["workerGroupSpecs"]] == [1]
    assert "nvidia.com/gpu" not in text


def test_the_users_text_stays_text(project, tmp_path):
    odd = "$(HF_TOKEN) `id` $HOME; 'a' \"b\" \\ #\n---\nkind: Pod\n\t é"
    (project / "$(x) 'y'.jsonl").write_text('{"prompt": "a"}')
    text, _ = manifest(
        f"params.note={yaml.dump(odd, default_style=chr(34), width=1000)}",
        "output_dir=$(id); x",
        "data.train=$(x) 'y'.jsonl",
        name="y",
        namespace="1e3",
    )
    config_map, job = yaml.safe_load_all(text)
    assert re.fullmatch(r"[a-z/. ]+", job["spec"]["entrypoint"])
    assert all(re.fullmatch(r"[\w.-]+", key, re.ASCII) for key in config_map["data"])
    assert 'name: "y"' in text and 'namespace: "1e3"' in text
    config = config_in_pod(text, tmp_path)
    assert config.params == {"note": odd} and config.output_dir.endswith("/mnt/chatflow/$(id); x")
    assert Path(config.data.train[0].path).name == "$(x) 'y'.jsonl"


def test_an_object_store_needs_no_volume_and_its_credentials_stay_out(project, tmp_path):
    text, warnings = manifest("output_dir=s3://KEYID:hidden@bucket/run?region=eu-west-1")
    assert config_in_pod(text, tmp_path).output_dir == "s3://bucket/run?region=eu-west-1"
    assert "persistentVolumeClaim" not in text and "credentials are left out" in warnings[0]
    assert not re.search("hidden|KEYID", text + str(warnings))


@pytest.mark.parametrize(
    ("entry", "address"),
    [
        ("'http://127.0.0.1:1/score'", "http://127.0.0.1:1/score"),
        ("'${env:SCORER}'", "${env:SCORER}"),
        (
            "{function: judge, params: {base_url: 'http://127.0.0.1:1/v1', model: m, rubric: '{completion}'}}",
            "http://127.0.0.1:1/v1",
        ),
    ],
)
def test_a_rewards_server_must_be_reachable_and_is_no_module(project, monkeypatch, entry, address):
    monkeypatch.setenv("SCORER", "http://127.0.0.1:1/score")
    _, warnings = manifest(f"models.reward.functions=[{entry}]")
    assert f"models.reward.functions: the pods must be able to reach {address}" in warnings
    assert not any("provide the module" in warning for warning in warnings)


def test_what_cannot_travel_is_warned_of(project, shelf, tmp_path):
    shutil.copytree(shelf.lm, project / "model")
    (project / "large.jsonl").write_bytes(bytes(1 << 20))
    (project / "medium.jsonl").write_text("{}\n" * 100_000)
    (project / "words.py").write_text("import in_the_image.abc\nCOUNT = 'medium.jsonl'\n")
    text, warnings = manifest(
        "data.train=[large.jsonl, medium.jsonl, /mnt/chatflow/rows.jsonl]",
        "data.eval=/elsewhere/rows.jsonl",
        "models.actor.path=./model",
        "models.ref={role: 'package.roles:Mine', path: /mnt/chatflow/ref, env: {HF_TOKEN: x}}",
    )
    expected = [
        "models.ref.role: the image must provide the module package.roles",
        'models.ref.env.HF_TOKEN: the Secret "chatflow-env" needs the key MODELS_REF_ENV_HF_TOKEN',
        "words.py imports in_the_image",
        "words.py mentions medium.jsonl",
        f"data.train.0.path: {project}/large.jsonl is too large",
        "data.eval.0.path: /elsewhere/rows.jsonl is not on this machine",
        f"models.actor.path: {project}/model is too large",
        "models.ref.role: this machine has no module package",
        "sized as if ref had",
        "without --rdma",
        'PersistentVolumeClaim "chatflow"',
        "kubectl create",
    ]
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True)), warnings
    large, medium, shared = config_in_pod(text, tmp_path, must_exist=False).data.train
    assert large.path == f"{project}/large.jsonl" and shared.path == f"{tmp_path}/pod/mnt/chatflow/rows.jsonl"
    assert Path(medium.path).is_relative_to(tmp_path / "pod") and Path(medium.path).stat().st_size == 300_000


@pytest.mark.parametrize(
    "options",
    [
        {"image": "a b"},
        {"image": ""},
        {"name": "Upper"},
        {"name": "a" * 48},
        {"namespace": "a\n"},
        {"volume_claim": "a/b"},
        {"hub_secret": "hf_abc"},
        {"devices_per_node": 0},
        {"devices_per_node": 10**9},
        {"env_secret": "A"},
        {"service_account": "a/"},
        {"pull_secret": ["good", "b c"]},
        {"node_selector": ["gpu"]},
        {"node_selector": ["a=b", "a=c"]},
        {"node_selector": ["absent:a=b"]},
        {"head_node_selector": ["main:a=b"]},
        {"rdma": "ib"},
        {"rdma": "rdma/ib=0"},
        {"rdma": "rdma/ib", "cpu": True},
        {"queue": "q" * 64},
    ],
)
def test_a_bad_option_is_refused_by_name(project, options):
    with pytest.raises(Refused, match="--" + next(iter(options)).replace("_", "-")):
        manifest(**options)


@pytest.mark.parametrize(
    ("code", "problem"),
    [("def (", "words.py is not valid"), ("#" * 2**20, "MODULE:NAME")],
    ids=["broken", "large"],
)
def test_code_that_could_not_run_there_is_refused(project, code, problem):
    (project / "words.py").write_text(code)
    with pytest.raises(Refused, match=problem):
        manifest()


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (["compute_flow=gpro"], "compute_flow"),
        (["params.nite=1"], "params.nite"),
        (["models.ref.pool=absent"], 'no pool "absent"'),
        (["models.actor.parallel.tp=3"], "multiple of 3"),
        (["models.actor.parallel.tp=16"], "--devices-per-node 16"),
        (["models.actor.devices=[1, 13]"], "whole tensor groups of 2"),
        (["models.actor.calls={train: {pool: Gen_Pool}}"], "calls.train"),
        (["models.reward.functions=rewards.py:absent"], 'has no "absent"'),
        (["models.reward.functions=chatflow.absent:f"], "chatflow.absent"),
        (["data.train=promts.jsonl"], "there is no .*promts.jsonl"),
        (["data.template='{question}'"], "question"),
        (["output_dir=hdfs://127.0.0.1:9/run"], "output_dir: .* does not support hdfs"),
        (["models.ref.path=./tools"], "has no config.json"),
        (["tracking.trackers=tensorboard", "output_dir=s3://bucket/run"], "tracking.folder"),
    ],
)
def test_what_the_pod_would_refuse_is_refused_although_the_model_cannot_be_read(project, overrides, problem):
    with pytest.raises(Refused, match=problem):
        manifest(*overrides)


def test_with_every_input_here_every_check_is_made(project, shelf):
    models = [f"models.{name}.path={shelf.lm}" for name in ("actor", "ref")]
    assert not [warning for warning in manifest(*models)[1] if "may still refuse" in warning or "as if" in warning]
    with pytest.raises(Refused, match="max_prompt_tokens"):
        manifest(*models, "data.max_prompt_tokens=2")


def test_a_gated_model_is_warned_of_and_a_wrong_revision_is_refused(project, shelf, hub):
    def is_unchecked(*overrides):
        return any("may still refuse" in warning for warning in manifest(*overrides)[1])

    assert is_unchecked()  # the hub hides a private model
    hub.push("owner/model", shelf.lm)
    hub.file_status = 401
    assert is_unchecked()
    hub.file_status = 200
    assert not is_unchecked()
    with pytest.raises(Refused, match='has no revision "v9"'):
        manifest("models.ref.revision=v9")
    assert not [path for path in hub.downloads if path.endswith(".safetensors")]


def test_a_package_that_only_the_image_has_is_no_reason_to_refuse(project, shelf, monkeypatch):
    for name in ("math_verify", "peft", "wandb"):
        monkeypatch.setitem(sys.modules, name, None)
    models = [f"models.{name}.path={shelf.lm}" for name in ("actor", "ref")]
    changes = ["models.actor.parallel={}", "models.actor.lora={}", "models.reward.functions=math"]
    warnings = "\n".join(manifest(*models, *changes, "tracking.trackers=wandb")[1])
    assert "no module peft" in warnings and "no module math_verify" in warnings and "WANDB_API_KEY" in warnings


def test_the_image_has_every_light_extra():
    root = Path(__file__).parents[2]
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (installed,) = re.findall(r'"\.\[(.*)\]"', (root / "Dockerfile").read_text())
    assert set(installed.split(",")) == extras.keys() - {"vllm", "benchmark", "test", "lint"}


@pytest.mark.parametrize(
    ("written", "cpu", "device"), [("auto", False, "cuda"), ("cuda", True, "cpu"), ("cpu", False, "cpu")]
)
def test_the_device_and_each_pools_group_are_written_in(project, tmp_path, written, cpu, device):
    text, _ = manifest(f"device={written}", "pools.idle.devices=2", "tracking.folder=logs", cpu=cpu)
    config = config_in_pod(text, tmp_path)
    assert config.device == device and ("nvidia.com/gpu" in text) == (device == "cuda")
    groups = [group["groupName"] for group in cluster(text)["workerGroupSpecs"]]
    assert [pool.node_group for pool in config.pools.values()] == [*groups, None]
    assert config.tracking.folder == f"{tmp_path}/pod/mnt/chatflow/logs"


def test_secrets_are_references_that_the_pods_require(project, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "from-the-environment")
    env = "{A: '${env:JUDGE_KEY}', B: '${env:HF_TOKEN}', API_KEY: written-in-the-config}"
    text, warnings = manifest(f"models.actor.env={env}", env_secret="keys")
    assert not re.search("from-the-environment|written-in-the-config", text + str(warnings))
    head, *workers, submitter = (pod["containers"][0] for pod in pod_specs(text))
    for container in (head, *workers):
        references = {
            each["name"]: each["valueFrom"]["secretKeyRef"] for each in container["env"] if "valueFrom" in each
        }
        assert references == {
            "HF_TOKEN": {"name": "hf-token", "key": "token", "optional": False},
            **{
                name: {"name": "keys", "key": name, "optional": False}
                for name in ("JUDGE_KEY", "MODELS_ACTOR_ENV_API_KEY")
            },
        }
    assert "secret" not in str(submitter).lower()
    for name in references:
        monkeypatch.setenv(name, name.lower())
    in_pod = config_in_pod(text, tmp_path).models["actor"].env
    assert in_pod == {"A": "judge_key", "B": "hf_token", "API_KEY": "models_actor_env_api_key"}


def test_the_clusters_flags_reach_the_pods(project, capsys):
    flags = "--service-account trainer --pull-secret a --pull-secret b --queue team --rdma vpc.amazonaws.com/efa=4"
    flags += " --node-selector gpu=h100 --node-selector Gen_Pool:gpu=l4 --head-node-selector example.com/kind=small"
    assert main(["kuberay", "config.yaml", "--image", IMAGE, *flags.split()]) == 0
    text, warnings = capsys.readouterr()
    assert "cannot meet the restricted" in warnings
    job, pods = list(yaml.safe_load_all(text))[1], pod_specs(text)
    assert job["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "team"} and job["spec"]["suspend"]
    small = {"example.com/kind": "small"}
    assert [pod["nodeSelector"] for pod in pods] == [small, {"gpu": "h100"}, {"gpu": "l4"}, small]
    for pod, is_worker in zip(pods, (False, True, True, False), strict=True):
        assert pod["serviceAccountName"] == "trainer" and pod["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
        (container,) = pod["containers"]
        assert container["resources"]["limits"].get("vpc.amazonaws.com/efa") == (4 if is_worker else None)
        assert container["securityContext"]["capabilities"].get("add") == (["IPC_LOCK"] if is_worker else None)
