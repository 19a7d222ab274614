"""Stands in for a pod: lays out what a RayJob manifest would mount, on this machine."""

import base64
import shlex

import yaml

from chatflow.deploy.kuberay import FILES_MOUNT, VOLUME_MOUNT


def lay_out(manifest, root):
    """Puts the head's files under `root` and returns the entrypoint for them.

    `/etc/chatflow` becomes `root/etc/chatflow`, and the volume `root/mnt/chatflow`.
    """
    config_map, job = yaml.safe_load_all(manifest)
    files = {key: text.encode() for key, text in config_map["data"].items()}
    files |= {key: base64.b64decode(text) for key, text in config_map.get("binaryData", {}).items()}
    files["config.yaml"] = files["config.yaml"].replace(VOLUME_MOUNT.encode(), f"{root}{VOLUME_MOUNT}".encode())
    (container,) = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    for mount in container["volumeMounts"]:
        path = root / mount["mountPath"].lstrip("/")
        if "subPath" in mount:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files[mount["subPath"]])
        else:
            path.mkdir(parents=True, exist_ok=True)
    return job["spec"]["entrypoint"].replace(FILES_MOUNT, shlex.quote(f"{root}{FILES_MOUNT}"))


def pod_specs(manifest):
    """Those of the head, of each worker group, and of the submitter."""
    spec = list(yaml.safe_load_all(manifest))[1]["spec"]
    groups = [spec["rayClusterSpec"]["headGroupSpec"], *spec["rayClusterSpec"]["workerGroupSpecs"]]
    return [template["spec"] for template in (*(group["template"] for group in groups), spec["submitterPodTemplate"])]
