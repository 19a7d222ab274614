"""The options of `chatflow kuberay`, checked against what Kubernetes accepts."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from chatflow.config.bounds import MAX_DEVICES
from chatflow.records.errors import Refused, suggest

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_DOTTED = rf"(?=[^/]{{1,253}}(/|$)){_LABEL}(\.{_LABEL})*"
_JOB_NAME = r"[a-z]([-a-z0-9]{0,45}[a-z0-9])?"  # KubeRay appends to it, and stays within 63
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"  # a label's value, or its key after the prefix
_SELECTOR = rf"({_DOTTED}/)?{_WORD}=({_WORD})?"
_RESOURCE = rf"(?!requests\.)(?![^/]*kubernetes\.io/)(?!nvidia\.com/gpu(=|$)){_DOTTED}/{_WORD}(=[1-9][0-9]{{0,3}})?"


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user says of the cluster. Each field is the flag of its name."""

    image: str
    name: str | None = None
    namespace: str | None = None
    devices_per_node: int | None = None
    cpu: bool = False
    volume_claim: str | None = None
    hub_secret: str = "hf-token"
    env_secret: str = "chatflow-env"
    service_account: str | None = None
    pull_secret: Sequence[str] = ()
    node_selector: Sequence[str] = ()  # each [POOL:]KEY=VALUE
    head_node_selector: Sequence[str] = ()  # each KEY=VALUE
    rdma: str | None = None  # RESOURCE[=COUNT]
    queue: str | None = None

    def __post_init__(self) -> None:
        plain = "use lower-case letters, digits and -"
        for field, pattern, fix in (
            ("image", r"[A-Za-z0-9][A-Za-z0-9._:/@-]*", "write REGISTRY/NAME:TAG"),
            ("name", _JOB_NAME, f"{plain}, at most 47 and a letter first"),
            ("namespace", _LABEL, plain),
            ("volume_claim", _DOTTED, plain),
            ("hub_secret", _DOTTED, plain),
            ("env_secret", _DOTTED, plain),
            ("service_account", _DOTTED, plain),
            ("pull_secret", _DOTTED, plain),
            (
                "node_selector",
                rf"([A-Za-z][A-Za-z0-9_]*:)?{_SELECTOR}",
                "write a node's label as KEY=VALUE or POOL:KEY=VALUE",
            ),
            ("head_node_selector", _SELECTOR, "write a node's label as KEY=VALUE"),
            ("rdma", _RESOURCE, "name a device plugin's resource, as in rdma/ib or vpc.amazonaws.com/efa=32"),
            ("queue", rf"(?=.{{1,63}}$){_DOTTED}", f"{plain}, at most 63"),
        ):
            given = getattr(self, field)
            for value in [given] if isinstance(given, str) else given or ():
                if not re.fullmatch(pattern, value):
                    raise Refused(f"--{field.replace('_', '-')}: Kubernetes would not accept {value!r}; {fix}")
        if self.devices_per_node is not None and self.devices_per_node < 1:
            raise Refused(f"--devices-per-node: must be at least 1, but is {self.devices_per_node}")
        if (self.devices_per_node or 1) > MAX_DEVICES:
            raise Refused(f"--devices-per-node: over the limit of {MAX_DEVICES:,} devices; lower it")
        self.head_labels()

    def check_pools(self, pools: Collection[str]) -> None:
        for pool, colon, _ in (selector.rpartition(":") for selector in self.node_selector):
            if colon and pool not in pools:
                raise Refused(f'--node-selector: the run uses no pool "{pool}"; {suggest(pool, pools)}')

    def source_of(self, variable: str) -> tuple[str, str]:
        """The Secret and its key that hold an environment variable."""
        return (self.hub_secret, "token") if variable == "HF_TOKEN" else (self.env_secret, variable)

    def head_labels(self) -> dict[str, str]:
        return _labels("--head-node-selector", self.head_node_selector)

    def worker_labels(self, pool: str) -> dict[str, str]:
        """What a pool's nodes must have. A selector that names the pool wins over one that names none."""
        parts = [selector.rpartition(":") for selector in self.node_selector]
        common, own = (
            _labels("--node-selector", [label for of, _, label in parts if of == each]) for each in ("", pool)
        )
        return common | own

    def rdma_resource(self) -> dict[str, int]:
        resource, _, count = (self.rdma or "").partition("=")
        return {resource: int(count or 1)} if resource else {}


def _labels(flag: str, selectors: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, _, value in (selector.partition("=") for selector in selectors):
        if labels.setdefault(key, value) != value:
            raise Refused(f"{flag}: no node has both {key}={labels[key]} and {key}={value}; give one")
    return labels
