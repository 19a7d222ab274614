"""Writes the Kubernetes objects that run a config under KubeRay: a ConfigMap of its files, and a RayJob."""

import base64
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from chatflow.config.addresses import is_uri, without_credentials
from chatflow.config.load import dump_config, load_config
from chatflow.config.paths import input_paths
from chatflow.config.redaction import by_reference, redacted
from chatflow.config.schema import Config
from chatflow.config.secret_rules import MASK
from chatflow.config.secret_text import REFERENCE
from chatflow.config.yaml_writer import to_yaml
from chatflow.deploy.config_map import CONFIG_MAP_BYTES, IN_THE_IMAGE, VOLUME_MOUNT, pack
from chatflow.records.errors import Refused
from chatflow.runtime.ray.version import require_ray

FILES_MOUNT = "/etc/chatflow"

_APPLY_BYTES = 200_000  # `kubectl apply` copies an object into an annotation, and those are limited to 256 KiB
_ENV_SECRET = "chatflow-env"
_GPUS_PER_NODE = 8
_USER = 1000  # as in the Dockerfile
_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_JOB_NAME = r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?"  # KubeRay appends to it, and stays within 63


def rayjob(
    config_path: Path,
    overrides: Sequence[str] = (),
    *,
    image: str,
    name: str | None = None,
    namespace: str | None = None,
    devices_per_node: int | None = None,
    cpu: bool = False,
    volume_claim: str | None = None,
    hub_secret: str = "hf-token",
) -> tuple[str, list[str]]:
    """The manifest as YAML, and warnings of what the cluster must supply."""
    _check_options(image, name, namespace, devices_per_node, volume_claim, hub_secret)
    config = load_config(config_path, overrides, must_exist=False)
    warnings = list(_warnings_of(shown := redacted(config)))
    if MASK in shown.output_dir:  # the pods have a cloud role, or the store's own variables
        config = config.model_copy(update={"output_dir": without_credentials(shown.output_dir)})
    config, variables = by_reference(config)
    warnings += [f'{key}: the Secret "{_ENV_SECRET}" needs the key {variable}' for variable, key in variables.items()]
    name = name or _name_for(config.output_dir)
    paths = input_paths(config)
    values = config.model_dump()
    values["output_dir"] = _output_dir(config.output_dir)
    if not config.pools:
        # Left open, the pool would be whatever part of the cluster happens to be up after a restart.
        needed = max((model.parallel.tp * model.parallel.pp for model in config.models.values()), default=1)
        values["pools"] = {"main": {"devices": max(needed, devices_per_node or 1)}}
    room = CONFIG_MAP_BYTES - 2 * len(dump_config(config).encode())  # it grows as its paths are rewritten
    files = pack(paths, values, room, warnings)
    config = Config.model_validate(values)
    files["config.yaml"] = dump_config(config).encode()

    on_volume = [values["output_dir"], *paths.values()]
    if volume_claim is None and any(Path(path).is_relative_to(VOLUME_MOUNT) for path in on_volume):
        volume_claim = "chatflow"
        warnings.append(
            f'the namespace needs a ReadWriteMany PersistentVolumeClaim "{volume_claim}" for {VOLUME_MOUNT}; '
            "create it, or name another with --volume-claim"
        )
    metadata = {"name": name, **({"namespace": namespace} if namespace else {})}
    config_map, mounts = _config_map(metadata, files)
    pods = _Pods(image, f"{name}-files", mounts, volume_claim, hub_secret)
    job = {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": metadata,
        "spec": {
            # This passes through Kubernetes' $(VAR) expansion and two shells, so it holds no user's text.
            "entrypoint": f"chatflow run {FILES_MOUNT}/config.yaml",
            "backoffLimit": 3,
            "shutdownAfterJobFinishes": True,
            "rayClusterSpec": {
                "rayVersion": require_ray("chatflow kuberay"),
                "authOptions": {"mode": "token"},
                "headGroupSpec": _head(config, pods),
                "workerGroupSpecs": list(_workers(config, pods, devices_per_node, cpu, warnings)),
            },
        },
    }
    text = to_yaml([config_map, job], width=110, allow_unicode=False)
    if len(text) > _APPLY_BYTES:
        warnings.append("the ConfigMap may be too large for `kubectl apply`; use `kubectl create`")
    return text, warnings


def _check_options(
    image: str, name: str | None, namespace: str | None, per_node: int | None, claim: str | None, secret: str
) -> None:
    dotted = rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*"
    plain = "use lower-case letters, digits and -"
    for option, value, pattern, fix in (
        ("--image", image, r"[A-Za-z0-9][A-Za-z0-9._:/@-]*", "write REGISTRY/NAME:TAG"),
        ("--name", name, _JOB_NAME, f"{plain}, at most 47 and a letter first"),
        ("--namespace", namespace, _LABEL, plain),
        ("--volume-claim", claim, dotted, plain),
        ("--hub-secret", secret, dotted, plain),
    ):
        if value is not None and not re.fullmatch(pattern, value):
            raise Refused(f"{option}: Kubernetes would not accept {value!r}; {fix}")
    if per_node is not None and per_node < 1:
        raise Refused(f"--devices-per-node: must be at least 1, but is {per_node}")


def _name_for(output_dir: str) -> str:
    last = without_credentials(output_dir).partition("?")[0].rstrip("/").rpartition("/")[2]
    return re.sub("[^a-z0-9]+", "-", f"chatflow-{last.lower()}")[:47].rstrip("-")


def _output_dir(output_dir: str) -> str:
    if is_uri(output_dir) or REFERENCE.match(output_dir):
        return output_dir
    path = Path(os.path.abspath(output_dir.removeprefix("file://")))
    if path.is_relative_to(VOLUME_MOUNT):
        return str(path)
    inside = path.is_relative_to(Path.cwd()) and path != Path.cwd()
    return str(VOLUME_MOUNT / path.relative_to(Path.cwd() if inside else "/"))


def _warnings_of(config: Config) -> Iterator[str]:
    """What the config needs besides files."""
    if is_uri(config.output_dir):
        dropped = "its credentials are left out; " * (MASK in config.output_dir)
        yield f'output_dir: {dropped}the pods need a cloud role, or keys in the Secret "{_ENV_SECRET}"'
    if config.checkpoint.every is None:
        yield "checkpoint.every: without checkpoints, a retry has nothing to resume from"
    references = [("compute_flow", config.compute_flow or "")]
    for name, model in config.models.items():
        references.append((f"models.{name}.role", model.role))
        references += [(f"models.{name}.functions", entry.function) for entry in model.functions]
    for key, reference in references:
        module = reference.rpartition(":")[0]
        if "://" in reference:
            yield f"{key}: the pods must be able to reach {reference}"
        elif module and not module.endswith(".py") and module.partition(".")[0] not in IN_THE_IMAGE:
            yield f"{key}: the image must provide the module {module}; a FILE.py:NAME would travel instead"


def _config_map(metadata: dict[str, str], files: dict[str, bytes]) -> tuple[dict[str, Any], list[Any]]:
    content: dict[str, dict[str, str]] = {}
    mounts = []
    for index, (place, data) in enumerate(sorted(files.items())):
        if ":" in place or not place.isprintable():
            raise Refused(f"Kubernetes cannot mount a file named {place.removeprefix('files/')!r}; rename it")
        key = f"{index}-{re.sub(r'[^A-Za-z0-9._-]', '_', Path(place).name)[-100:]}" if index else place
        try:
            text = data.decode()
            content.setdefault("data", {})[key] = text
        except UnicodeDecodeError:
            content.setdefault("binaryData", {})[key] = base64.b64encode(data).decode()
        # Mounted whole, a ConfigMap is links into a folder whose name differs from pod to pod.
        mounts.append({"name": "files", "mountPath": f"{FILES_MOUNT}/{place}", "subPath": key})
    metadata = {**metadata, "name": f"{metadata['name']}-files"}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, **content}, mounts


class _Pods:
    """What the head and the workers have in common."""

    def __init__(self, image: str, config_map: str, mounts: list[Any], claim: str | None, secret: str) -> None:
        self._image = image
        self._token = {"secretKeyRef": {"name": secret, "key": "token", "optional": True}}
        self._mounts = [*mounts, {"name": "shm", "mountPath": "/dev/shm"}]
        self._volumes: list[Any] = [
            {"name": "files", "configMap": {"name": config_map}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ]
        if claim:
            self._mounts.append({"name": "runs", "mountPath": VOLUME_MOUNT})
            self._volumes.append({"name": "runs", "persistentVolumeClaim": {"claimName": claim}})

    def template(self, name: str, cores: int, memory_gib: int, gpus: int = 0) -> dict[str, Any]:
        resources: dict[str, Any] = {"cpu": cores, "memory": f"{memory_gib}Gi"}
        env: list[Any] = [{"name": "HF_TOKEN", "valueFrom": self._token}]
        spec: dict[str, Any] = {}
        if gpus:
            resources["nvidia.com/gpu"] = gpus
            spec["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
        else:
            # Some CUDA images would otherwise show the pod every GPU of its node.
            env.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
        container = {
            "name": name,
            "image": self._image,
            "resources": {"requests": resources, "limits": resources},
            "env": env,
            "envFrom": [{"secretRef": {"name": _ENV_SECRET, "optional": True}}],
            "volumeMounts": self._mounts,
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        security = {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        return {"spec": {"containers": [container], "volumes": self._volumes, "securityContext": security, **spec}}


def _head(config: Config, pods: _Pods) -> dict[str, Any]:
    processes = config.schedule.op_workers + sum(not (m.pool or m.path) for m in config.models.values())
    return {
        # With no cores to offer, the head is never given a model's rank.
        "rayStartParams": {"num-cpus": "0", "num-gpus": "0"},
        "template": pods.template("ray-head", cores=1 + processes, memory_gib=6 + 2 * processes),
    }


def _workers(
    config: Config, pods: _Pods, devices_per_node: int | None, cpu: bool, warnings: list[str]
) -> Iterator[dict[str, Any]]:
    """A group for each pool, in equal pods that hold exactly its devices."""
    for index, (name, pool) in enumerate(config.pools.items()):
        models = [model for model in config.models.values() if (model.pool or (model.path and "main")) == name]
        most = min(pool.devices, devices_per_node or _GPUS_PER_NODE)
        sizes = [size for size in range(most, 0, -1) if pool.devices % size == 0]
        whole = [size for size in sizes if all(size % model.parallel.tp == 0 for model in models)]
        if not whole:
            warnings.append(f"pools.{name}: a tensor-parallel group will span pods, which is slow")
        size = (whole or sizes)[0]
        cores, memory_gib = (2, 2 + 2 * len(models)) if cpu else (4, 8 + 8 * len(models))  # for one device
        replicas = pool.devices // size
        yield {
            "groupName": re.sub("[^a-z0-9]+", "-", f"{name.lower()[:20]}-{index}"),
            **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), replicas),
            "rayStartParams": {"num-gpus": str(0 if cpu else size)},
            "template": pods.template("ray-worker", cores * size, memory_gib * size, 0 if cpu else size),
        }
