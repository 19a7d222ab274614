"""The pod templates of a RayJob: its head, its workers, and the pod that submits the job."""

from collections.abc import Collection
from typing import Any

from chatflow.deploy.config_map import VOLUME_MOUNT
from chatflow.deploy.kuberay_options import Options
from chatflow.deploy.machines import Machine

_USER = 1000  # as in the Dockerfile
_GPU = "nvidia.com/gpu"
_NO_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}  # or some CUDA images show every GPU of the node
_NO_REPORTS = {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"}


class Pods:
    """The pod templates of a job. All meet the `restricted` Pod Security level, unless the job uses RDMA."""

    def __init__(
        self, options: Options, config_map: str, mounts: list[Any], claim: str | None, variables: Collection[str]
    ) -> None:
        """`variables` are those that the config refers to. No pod starts while the Secret lacks one."""
        self._options = options
        # Kubernetes gives an added capability to root alone. The head writes the same folders, so it is root too.
        self._as_root = bool(options.rdma)
        self._env = []
        for variable in dict.fromkeys(["HF_TOKEN", *variables]):
            secret, key = options.source_of(variable)
            reference = {"name": secret, "key": key, "optional": variable not in variables}
            self._env.append({"name": variable, "valueFrom": {"secretKeyRef": reference}})
        self._mounts = [*mounts, {"name": "shm", "mountPath": "/dev/shm"}]
        self._volumes: list[Any] = [
            {"name": "files", "configMap": {"name": config_map}},
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ]
        if claim:
            self._mounts.append({"name": "runs", "mountPath": VOLUME_MOUNT})
            self._volumes.append({"name": "runs", "persistentVolumeClaim": {"claimName": claim}})

    def head(self, machine: Machine) -> dict[str, Any]:
        container = self._ray_container("ray-head", machine, {})
        return self._pod(container, self._options.head_labels(), self._as_root, volumes=self._volumes)

    def worker(self, pool: str, machine: Machine, on_gpus: bool) -> dict[str, Any]:
        devices = {_GPU: machine.devices, **self._options.rdma_resource()} if on_gpus else {}
        container, more = self._ray_container("ray-worker", machine, devices), {}
        if self._options.rdma:  # an adapter's buffers are locked in memory, beyond the usual limit
            container["securityContext"]["capabilities"]["add"] = ["IPC_LOCK"]
        if devices:
            more["tolerations"] = [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in devices]
        return self._pod(container, self._options.worker_labels(pool), self._as_root, volumes=self._volumes, **more)

    def submitter(self) -> dict[str, Any]:
        """KubeRay fills in the command. Its own template has no security context, pull secret or service account."""
        resources = {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"cpu": 1, "memory": "1Gi"}}
        container = self._container("ray-job-submitter", resources, env=[_NO_REPORTS, _NO_GPUS])
        return self._pod(container, self._options.head_labels(), as_root=False, restartPolicy="Never")

    def _ray_container(self, name: str, machine: Machine, devices: dict[str, int]) -> dict[str, Any]:
        limits = {"cpu": machine.cores, "memory": f"{machine.memory_gib}Gi", **devices}
        # Disk has no limit, because a pod that passed it would be evicted from a node that still has room.
        requests = limits | {"ephemeral-storage": f"{machine.disk_gib}Gi"}
        return self._container(
            name,
            {"requests": requests, "limits": limits},
            env=[*self._env, _NO_REPORTS, *([] if devices else [_NO_GPUS])],
            envFrom=[{"secretRef": {"name": self._options.env_secret, "optional": True}}],
            volumeMounts=self._mounts,
            **({"workingDir": "/root"} if self._as_root else {}),
        )

    def _container(self, name: str, resources: dict[str, Any], **fields: Any) -> dict[str, Any]:
        security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        return {
            "name": name,
            "image": self._options.image,
            "resources": resources,
            **fields,
            "securityContext": security,
        }

    def _pod(self, container: dict[str, Any], labels: dict[str, str], as_root: bool, **fields: Any) -> dict[str, Any]:
        security = {
            "runAsNonRoot": not as_root,
            "runAsUser": 0 if as_root else _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        given = {
            "serviceAccountName": self._options.service_account,
            "imagePullSecrets": [{"name": name} for name in dict.fromkeys(self._options.pull_secret)],
            "nodeSelector": labels,
        }
        fields |= {key: value for key, value in given.items() if value}
        return {"spec": {"containers": [container], "securityContext": security, **fields}}
