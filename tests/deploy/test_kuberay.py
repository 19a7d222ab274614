import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from chatflow.config.load import load_config
from chatflow.deploy.kuberay import rayjob
from chatflow.records.errors import Refused
from tests.rayjob import lay_out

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
    "flow.py": "import re\nimport words\n\ndef flow():\n    from tools.inner import N\n    return N\n",
    "rewards.py": "from words import COUNT\n\ndef brevity():\n    return COUNT\n",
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
    return folder


def manifest(*overrides, **options):
    return rayjob(Path("config.yaml"), overrides, **{"image": IMAGE, **options})


def cluster(text):
    return list(yaml.safe_load_all(text))[1]["spec"]["rayClusterSpec"]


def config_in_pod(text, tmp_path, **options):
    program, command, path = shlex.split(lay_out(text, tmp_path / "pod"))
    assert (program, command) == ("chatflow", "run")
    return load_config(path, **options)


def strict(schema):
    """The schema as the API server applies it under strict field validation."""
    if isinstance(schema, list):
        return [strict(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {key: strict(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        closed.setdefault("additionalProperties", False)
    return closed


@pytest.fixture(scope="module")
def validator():
    folder = os.environ.get("CHATFLOW_KUBERAY_SCHEMAS")
    if not folder:
        pytest.skip("set CHATFLOW_KUBERAY_SCHEMAS to a folder with KubeRay's ray.io_rayjobs.yaml")
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    definition = yaml.load(Path(folder, "ray.io_rayjobs.yaml").read_text(), loader)
    (version,) = [version for version in definition["spec"]["versions"] if version["name"] == "v1"]
    return jsonschema.Draft4Validator(strict(version["schema"]["openAPIV3Schema"]))


@pytest.mark.needs("ray")
@pytest.mark.parametrize(
    ("overrides", "options"),
    [((), {}), (("output_dir=s3://bucket/run", "pools={}"), {"cpu": True, "namespace": "team"})],
)
def test_the_rayjob_fits_kuberays_schema_with_no_unknown_field(project, validator, overrides, options):
    job = list(yaml.safe_load_all(manifest(*overrides, **options)[0]))[1]
    validator.validate(job)
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["mounts"] = []
    assert not validator.is_valid(job)


@pytest.mark.needs("ray")
def test_the_pod_has_the_code_its_neighbours_and_the_data(project, tmp_path):
    text, warnings = manifest(volume_claim="shared")
    shutil.rmtree(project.parent)
    os.chdir(tmp_path)
    config = config_in_pod(text, tmp_path)
    code = "import sys; from chatflow.config.source import load_object\n"
    code += "print([load_object(reference, '')() for reference in sys.argv[1:]])"
    references = [config.compute_flow, config.models["reward"].functions[0].function]
    assert subprocess.check_output([sys.executable, "-c", code, *references], text=True) == "[7, 3]\n"
    assert Path(config.data.train[0].path).read_bytes() == PROJECT["../data/prompts.jsonl"].encode()
    assert config.output_dir == f"{tmp_path}/pod/mnt/chatflow/runs/My Run_1"
    assert config.models["actor"].path == "owner/model"
    assert warnings == [] and "unused" not in text and str(tmp_path) not in text


@pytest.mark.needs("ray")
def test_globs_folders_and_binary_files_travel(project, tmp_path):
    for name in ("parts/a/1.parquet", "parts/a/2.parquet", "held out/test.parquet"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(b"\xff" + name.encode())
    config = config_in_pod(manifest("data.train=parts/*/*.parquet", "data.eval=held out")[0], tmp_path)
    files = tmp_path / "pod/etc/chatflow/files"
    assert config.data.train[0].path == f"{files}/parts/*/*.parquet"
    assert (files / "parts/a/2.parquet").read_bytes() == b"\xffparts/a/2.parquet"
    assert os.listdir(config.data.eval[0].path) == ["test.parquet"]


@pytest.mark.needs("ray")
def test_the_cluster_is_sized_from_the_pools(project):
    spec = cluster(manifest(devices_per_node=6)[0])
    pods = [group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]
    gpus = [pod["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") for pod in pods]
    assert gpus == [None, 4, 3] and [group["replicas"] for group in spec["workerGroupSpecs"]] == [4, 1]
    assert spec["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0", "num-gpus": "0"}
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


@pytest.mark.needs("ray")
def test_a_default_pool_is_fixed_at_one_node(project, tmp_path):
    text, _ = manifest("pools={}", "models.ref.pool=null", devices_per_node=4, cpu=True)
    assert config_in_pod(text, tmp_path).pools["main"].devices == 4
    assert [group["replicas"] for group in cluster(text)["workerGroupSpecs"]] == [1]
    assert "nvidia.com/gpu" not in text


@pytest.mark.needs("ray")
def test_the_users_text_stays_text(project, tmp_path):
    odd = "$(HF_TOKEN) `id` $HOME; 'a' \"b\" \\ #\n---\nkind: Pod\n\t é"
    (project / "$(x) 'y'.jsonl").write_text("{}")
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


@pytest.mark.needs("ray")
def test_an_object_store_needs_no_volume_and_its_credentials_stay_out(project, tmp_path):
    text, warnings = manifest("output_dir=s3://KEYID:hidden@bucket/run?region=eu-west-1")
    assert config_in_pod(text, tmp_path).output_dir == "s3://bucket/run?region=eu-west-1"
    assert "persistentVolumeClaim" not in text and "credentials are left out" in warnings[0]
    assert not re.search("hidden|KEYID", text + str(warnings))


@pytest.mark.needs("ray")
def test_what_cannot_travel_is_warned_of(project, tmp_path):
    (project / "model").mkdir()
    (project / "large.jsonl").write_bytes(bytes(1 << 20))
    (project / "medium.jsonl").write_text("{}\n" * 100_000)
    (project / "words.py").write_text("import sympy.abc\nCOUNT = open('unused.py')\n")
    text, warnings = manifest(
        "data.train=[large.jsonl, medium.jsonl, /mnt/chatflow/rows.jsonl]",
        "data.eval=/elsewhere/rows.jsonl",
        "models.ref={role: 'package.roles:Mine', path: ./model, env: {HF_TOKEN: x}}",
    )
    expected = [
        "models.ref.role: the image must provide the module package.roles",
        'models.ref.env.HF_TOKEN: the Secret "chatflow-env" needs the key MODELS_REF_ENV_HF_TOKEN',
        "words.py imports sympy",
        "words.py mentions unused.py",
        f"data.train.0.path: {project}/large.jsonl is too large",
        "data.eval.0.path: /elsewhere/rows.jsonl is not on this machine",
        f"models.ref.path: {project}/model is too large",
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
