"""Applies printed RayJobs to a real kube-apiserver. There is no operator and no kubelet, so nothing runs.

It needs etcd, kube-apiserver, kubectl and openssl, and KubeRay's CRDs in the folder CHATFLOW_KUBERAY_SCHEMAS.
"""

import json
import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from tenacity import Retrying, stop_after_delay, wait_fixed

from chatflow.cli.recipes import recipe_names, write_recipe
from chatflow.deploy.kuberay import rayjob
from chatflow.runtime.ports import reserved_port
from tests.rayjob import pod_specs

SCHEMAS = os.environ.get("CHATFLOW_KUBERAY_SCHEMAS")
MISSING = [name for name in ("etcd", "kube-apiserver", "kubectl", "openssl") if not shutil.which(name)]
pytestmark = [
    pytest.mark.needs("ray"),
    pytest.mark.skipif(not SCHEMAS, reason="set CHATFLOW_KUBERAY_SCHEMAS to a folder with ray.io_rayjobs.yaml"),
    pytest.mark.skipif(bool(MISSING), reason=f"not on PATH: {', '.join(MISSING)}"),
]
EVERY_FLAG = {
    "service_account": "trainer",
    "pull_secret": ["registry"],
    "node_selector": ["example.com/gpu=h100", "gen:zone=1e3", "empty="],
    "head_node_selector": ["kind=no"],
    "queue": "team",
    "env_secret": "keys",
}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), uuid.uuid4().hex
    store, peers, port = f"http://127.0.0.1:{reserved_port()}", f"http://127.0.0.1:{reserved_port()}", reserved_port()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key.pem"], check=True, capture_output=True)
    etcd = f"etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store} "
    etcd += f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
    server = f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=certs "
    server += "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 "
    server += "--service-account-issuer=test --service-account-key-file=key.pem "
    server += "--service-account-signing-key-file=key.pem --token-auth-file=tokens.csv --authorization-mode=RBAC"
    login = [f"--server=https://127.0.0.1:{port}", f"--token={token}", "--certificate-authority=certs/apiserver.crt"]

    def kubectl(*arguments, text=None):
        """Gives what it printed, or raises an AssertionError with its complaint."""
        env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        command = ["kubectl", *login, *arguments]
        done = subprocess.run(command, input=text, capture_output=True, text=True, cwd=folder, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with ExitStack() as stack:
        log = stack.enter_context((folder / "servers.log").open("w"))
        for command in (etcd, server):
            process = stack.enter_context(subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)
        patiently = Retrying(stop=stop_after_delay(180), wait=wait_fixed(1), reraise=True)
        patiently(kubectl, "get", "--raw=/readyz")
        for definition in Path(SCHEMAS).absolute().glob("ray.io_*.yaml"):
            kubectl("create", "-f", definition)
        patiently(kubectl, "wait", "--for=condition=Established", "crd", "--all")
        for level in ("restricted", "baseline", "privileged"):
            kubectl("create", "namespace", level)
            kubectl("label", "namespace", level, f"pod-security.kubernetes.io/enforce={level}")
            for account in ("default", "trainer"):
                kubectl("create", "serviceaccount", account, "--namespace", level)
        yield kubectl


def create(kubectl, text, namespace="restricted"):
    kubectl("create", "--validate=strict", "--warnings-as-errors", "--namespace", namespace, "-f", "-", text=text)


def as_pods(specs):
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "pod-"}, "spec": each} for each in specs]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})


def printed(name, folder, *overrides, **options):
    options = {"image": "example.com/chatflow:1", "name": f"job-{uuid.uuid4().hex}", **options}
    return rayjob(write_recipe(name, folder), overrides, **options)[0]


@pytest.mark.parametrize("cpu", [False, True], ids=["gpu", "cpu"])
@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_is_accepted_and_its_pods_are_restricted(kubectl, tmp_path, name, cpu):
    create(kubectl, text := printed(name, tmp_path, cpu=cpu))
    create(kubectl, as_pods(pod_specs(text)))


def test_every_flag_is_accepted_and_the_files_are_stored_unchanged(kubectl, tmp_path):
    overrides = ["models.actor.env={KEY: '${env:JUDGE_KEY}'}", "tracking.name='é $(HOME) \"no\"'"]
    create(kubectl, text := printed("gsm8k-70b", tmp_path, *overrides, **EVERY_FLAG))
    create(kubectl, as_pods(pod_specs(text)))
    config_map = next(yaml.safe_load_all(text))
    stored = kubectl("get", "configmap", config_map["metadata"]["name"], "--namespace=restricted", "--output=json")
    assert json.loads(stored)["data"] == config_map["data"]


def test_with_rdma_the_workers_need_the_privileged_level(kubectl, tmp_path):
    create(kubectl, text := printed("gsm8k-70b", tmp_path, rdma="rdma/ib", **EVERY_FLAG), "privileged")
    create(kubectl, as_pods(pod_specs(text)), "privileged")
    for level in ("restricted", "baseline"):
        with pytest.raises(AssertionError, match=f'violates PodSecurity "{level}.*IPC_LOCK'):
            create(kubectl, as_pods(pod_specs(text)[1:2]), level)


def test_the_server_refuses_an_unknown_field(kubectl, tmp_path):
    with pytest.raises(AssertionError, match=r"unknown field .*mounts"):
        create(kubectl, printed("sft-sentiment", tmp_path).replace("volumeMounts", "mounts"))
