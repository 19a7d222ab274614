"""Says what a RayJob needs of its image, its Secret and its network, which the manifest cannot supply."""

from collections.abc import Iterator

from chatflow.config.addresses import is_uri
from chatflow.config.schema import Config, RewardFunctionConfig
from chatflow.config.secret_rules import MASK
from chatflow.deploy.config_map import IN_THE_IMAGE, SANDBOX_NEEDS
from chatflow.deploy.kuberay_options import Options
from chatflow.rewards.kinds import kind_of

_TRACKER_VARIABLES = {"wandb": "WANDB_API_KEY", "mlflow": "MLFLOW_TRACKING_URI"}


def build_command(config: Config, image: str) -> str:
    """The command that builds an image with all that the config needs from chatflow's Dockerfile."""
    if config.device == "cpu":
        return f"docker build -t {image} --build-arg DEVICE=cpu ."
    return f"docker build -t {image} {'--target vllm ' * bool(_own_engines(config))}."


def needs(config: Config, options: Options) -> Iterator[str]:
    """Warnings of what the config, whose secrets are masked, needs besides files."""
    secret = f'the Secret "{options.env_secret}"'
    for key, label in _own_engines(config).items():
        if config.device == "cpu":
            yield f"{key}: the image must provide a build of {label} for CPUs, which the Dockerfile does not have"
        else:
            yield f"{key}: the default image has no {label}; build it with `{build_command(config, options.image)}`"
    if is_uri(config.output_dir):
        dropped = "its credentials are left out; " * (MASK in config.output_dir)
        yield f"output_dir: {dropped}the pods need a cloud role through --service-account, or keys in {secret}"
    for tracker in config.tracking.trackers:
        if variable := _TRACKER_VARIABLES.get(tracker):
            yield f"tracking.trackers: {tracker} needs {variable} in {secret}"
    if config.checkpoint.every is None:
        yield "checkpoint.every: without checkpoints, a retry has nothing to resume from"
    yield from _module_needs("compute_flow", config.compute_flow or "")
    for name, model in config.models.items():
        yield from _module_needs(f"models.{name}.role", model.role)
        for entry in model.functions:
            yield from _reward_needs(f"models.{name}.functions", entry)
    if options.rdma:
        yield (
            "--rdma: the workers need the capability IPC_LOCK, and they and the head run as root, so these pods cannot "
            "meet the restricted Pod Security level, nor the baseline one; use a namespace at the privileged level"
        )


def _reward_needs(key: str, entry: RewardFunctionConfig) -> Iterator[str]:
    kind = kind_of(entry)
    for address in kind.addresses(entry):
        yield f"{key}: the pods must be able to reach {address}"
    if kind.uses_sandbox:
        yield f"{key}: the {entry.function} reward uses the sandbox, and {SANDBOX_NEEDS}"
    if not kind.is_remote:
        yield from _module_needs(key, entry.function)


def _module_needs(key: str, reference: str) -> Iterator[str]:
    module = reference.rpartition(":")[0]
    if module and not module.endswith(".py") and module.partition(".")[0] not in IN_THE_IMAGE:
        yield f"{key}: the image must provide the module {module}; a FILE.py:NAME would travel instead"


def _own_engines(config: Config) -> dict[str, str]:
    """The sampling engines that are packages of their own, by the key that names each."""
    engines = {name: model.sampling_engine for name, model in config.models.items()}
    return {f"models.{name}.calls.generate.engine": each.label for name, each in engines.items() if each.holds_weights}
