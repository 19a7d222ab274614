"""Writes the Kubernetes objects that run a config under KubeRay: a ConfigMap of its files, and a RayJob."""

import base64
import math
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from chatflow.config.addresses import is_uri, without_credentials
from chatflow.config.load import dump_config, load_config
from chatflow.config.paths import input_paths
from chatflow.config.placeholders import require_objects
from chatflow.config.redaction import by_reference, redacted
from chatflow.config.schema import Config
from chatflow.config.secret_rules import MASK
from chatflow.config.secret_text import REFERENCE
from chatflow.config.yaml_writer import to_yaml
from chatflow.deploy.config_map import CONFIG_MAP_BYTES, VOLUME_MOUNT, images_left_behind, pack, refuse_absent
from chatflow.deploy.kuberay_options import Options
from chatflow.deploy.machines import (
    GIB,
    GPUS_PER_NODE,
    Machine,
    devices_per_machine,
    group_name,
    job_name,
    with_devices,
)
from chatflow.deploy.needs import build_command, needs
from chatflow.deploy.pods import Pods
from chatflow.records.errors import Refused
from chatflow.runtime.ray.version import require_ray

FILES_MOUNT = "/etc/chatflow"

_APPLY_BYTES = 200_000  # `kubectl apply` copies an object into an annotation, and those are limited to 256 KiB
_DEFAULT_CLAIM = "chatflow"
_PULL_SECONDS = 1800  # for new nodes to start and pull the image
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def rayjob(config_path: Path, overrides: Sequence[str] = (), **given: Any) -> tuple[str, list[str]]:
    """The manifest as YAML, and warnings of what the cluster must supply. `given` are the fields of `Options`."""
    options, ray_version = Options(**given), require_ray("chatflow kuberay")
    config = load_config(config_path, overrides, must_exist=False)
    require_objects(config)
    paths = input_paths(config)
    refuse_absent(paths, [Path.cwd(), Path(config_path).expanduser().absolute().parent])
    # Only now, so that a mistyped flag or key is refused without waiting for torch.
    from chatflow.deploy.checks import check_job
    from chatflow.deploy.sizing import Sizing

    warnings: list[str] = []
    config = with_devices(config, options.cpu, options.devices_per_node or 1, warnings)
    on_gpus = config.device == "cuda"
    if options.rdma and not on_gpus:
        raise Refused("--rdma: only NCCL, between GPUs, uses RDMA, and this run is on CPUs; remove the flag")
    warnings += needs(redacted(config), options)
    written, variables = _without_secrets(config, options, warnings)
    values = written.model_dump()
    values["output_dir"] = _on_volume(written.output_dir)
    if config.tracking.folder:
        values["tracking"]["folder"] = _on_volume(config.tracking.folder)
    room = CONFIG_MAP_BYTES - 2 * len(dump_config(written).encode())  # it grows as its paths are rewritten
    files = pack(paths, values, room, warnings)

    checked = check_job(config, same_packages=False)
    sizing = Sizing(checked)
    pools = {name: size for name in config.pools if (size := checked.placement.pools.get(name))}
    options.check_pools(pools)
    most = options.devices_per_node or GPUS_PER_NODE
    workers = {pool: sizing.worker(pool, devices_per_machine(checked.placement, pool, most)) for pool in pools}
    warnings += [*checked.warnings, *sizing.warnings, *(images_left_behind(checked.job) if checked.job else ())]
    if on_gpus and not options.rdma and sum(pools[pool] // each.devices for pool, each in workers.items()) > 1:
        warnings.append("without --rdma, NCCL uses TCP between pods, which is far slower")
    for pool, settings in values["pools"].items():
        settings["node_group"] = group_name(config, pool) if pool in pools else None
    files["config.yaml"] = dump_config(in_pod := Config.model_validate(values)).encode()

    used_paths = [in_pod.output_dir, in_pod.tracking.folder or "", *paths.values()]
    claim = _volume_claim(options, used_paths, warnings)
    metadata = {"name": options.name or job_name(written.output_dir)}
    metadata |= {"namespace": options.namespace} if options.namespace else {}
    config_map, mounts = _config_map(metadata, files)
    pods, head = Pods(options, config_map["metadata"]["name"], mounts, claim, variables), sizing.head()
    cluster = {
        "rayVersion": ray_version,
        "authOptions": {"mode": "token"},
        "headGroupSpec": {"rayStartParams": _start_params(head, on_gpus), "template": pods.head(head)},
        "workerGroupSpecs": [
            {
                "groupName": in_pod.pools[pool].node_group,
                **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), pools[pool] // machine.devices),
                "rayStartParams": _start_params(machine, on_gpus),
                "template": pods.worker(pool, machine, on_gpus),
            }
            for pool, machine in workers.items()
        ],
    }
    job = _job(metadata, config, options.queue, {"submitterPodTemplate": pods.submitter(), "rayClusterSpec": cluster})
    text = f"# The image, from chatflow's source: {build_command(config, options.image)}\n"
    text += to_yaml([config_map, job], width=110, allow_unicode=False)
    if len(text) > _APPLY_BYTES:
        warnings.append("the ConfigMap may be too large for `kubectl apply`; use `kubectl create`")
    return text, warnings


def _without_secrets(config: Config, options: Options, warnings: list[str]) -> tuple[Config, Collection[str]]:
    """`config` with a reference to an environment variable in place of each secret, and those variables."""
    if MASK in (shown := redacted(config).output_dir):  # the pods have a cloud role, or the store's own variables
        config = config.model_copy(update={"output_dir": without_credentials(shown)})
    config, variables = by_reference(config)
    for variable, key in variables.items():
        secret, entry = options.source_of(variable)
        warnings.append(f'{key}: the Secret "{secret}" needs the key {entry}')
    return config, variables


def _volume_claim(options: Options, used_paths: Sequence[str], warnings: list[str]) -> str | None:
    """The claim that the pods mount: the one that was named, or the default one if a path needs it."""
    if options.volume_claim or not any(Path(path).is_relative_to(VOLUME_MOUNT) for path in used_paths):
        return options.volume_claim
    warnings.append(
        f'the namespace needs a ReadWriteMany PersistentVolumeClaim "{_DEFAULT_CLAIM}" for {VOLUME_MOUNT}; '
        "create it, or name another with --volume-claim"
    )
    return _DEFAULT_CLAIM


def _job(metadata: dict[str, str], config: Config, queue: str | None, pods: dict[str, Any]) -> dict[str, Any]:
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": metadata | ({"labels": {_QUEUE_LABEL: queue}} if queue else {}),
        "spec": {
            # This passes through Kubernetes' $(VAR) expansion and two shells, so it holds no user's text.
            "entrypoint": f"chatflow run {FILES_MOUNT}/config.yaml",
            "backoffLimit": 3,
            # KubeRay waits for every pod, so a job that is placed in part would hold its GPUs for ever.
            "preRunningDeadlineSeconds": min(_PULL_SECONDS + math.ceil(config.faults.placement_seconds), 2**31 - 1),
            "shutdownAfterJobFinishes": True,
            **({"suspend": True} if queue else {}),  # until Kueue has room for all the pods
            **pods,
        },
    }


def _start_params(machine: Machine, on_gpus: bool) -> dict[str, str]:
    """Offers Ray exactly a pod's devices, so that the head gets no rank, and no pod more than it is sized for."""
    gpus = machine.devices if on_gpus else 0
    offered = {"num-cpus": machine.cores if gpus else machine.devices, "num-gpus": gpus}
    # Ray would take 30% of the pod's memory for its object store.
    return {
        key: str(value) for key, value in (offered | {"object-store-memory": machine.object_store_gib * GIB}).items()
    }


def _on_volume(output_dir: str) -> str:
    """Where the pods write what this machine would write to `output_dir`."""
    if is_uri(output_dir) or REFERENCE.match(output_dir):
        return output_dir
    path = Path(os.path.abspath(output_dir.removeprefix("file://")))
    if path.is_relative_to(VOLUME_MOUNT):
        return str(path)
    inside = path.is_relative_to(Path.cwd()) and path != Path.cwd()
    return str(VOLUME_MOUNT / path.relative_to(Path.cwd() if inside else "/"))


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
