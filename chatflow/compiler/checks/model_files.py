"""Checks what a model's files hold: adapters, quantized weights, and parts that training would leave out."""

from collections.abc import Iterator, Mapping

from chatflow.compiler.checks.experts import is_balanced
from chatflow.config.schema import Config, ModelConfig
from chatflow.flow.graph import Graph
from chatflow.flow.role import Role
from chatflow.models.configs import NO_CUSTOM_CODE
from chatflow.models.info import ModelInfo
from chatflow.records.errors import Refused
from chatflow.roles.policy import Policy
from chatflow.roles.reward import Reward
from chatflow.storage.adapter_folder import find_adapter
from chatflow.storage.hub import model_folder


def check_files(key: str, model: ModelConfig, model_info: ModelInfo) -> None:
    """`key` is the model's."""
    if adapter := find_adapter(model_folder(model)):  # first, since it is an adapter's base that may be quantized
        from chatflow.models.adapted import check_adapter  # seconds

        try:
            check_adapter(adapter)
        except Refused as error:
            raise Refused(f"{key}.path: {error}") from None
    if quantization := model_info.quantization:
        quantized = f"{model.path} is quantized with {quantization.method}"
        plain = "name the model without quantization"
        if model.optimizer and not quantization.dequantizes:
            raise Refused(f"{key}.path: {quantized}, and such weights cannot be trained, with or without lora; {plain}")
        if quantization.obstacle:
            raise Refused(f"{key}.path: {quantized}, and cannot be loaded: {quantization.obstacle}\nOr {plain}.")


def file_warnings(
    config: Config, graph: Graph, roles: Mapping[str, type[Role]], model_info: Mapping[str, ModelInfo]
) -> Iterator[str]:
    """Warnings of what a model's files ask for or hold, and the run goes without."""
    trained = {node.model for node in graph.nodes.values() if node.writes and node.kind == "call"}
    for name, info in model_info.items():
        key = f"models.{name}.path"
        if info.custom_class:
            yield (
                f"{key}: the checkpoint is of the custom class {info.custom_class}, and {NO_CUSTOM_CODE}, so it runs "
                f"as transformers' own {info.model_type}"
            )
        if name not in trained or not config.models[name].optimizer:
            continue
        if info.router_loss and not is_balanced(config.models[name], info):
            yield (
                f"{key}: its config asks for an auxiliary loss that balances the experts' routers "
                f"({info.router_loss}), and transformers defines none for {info.model_type} that chatflow can follow, "
                "so the model is trained without it"
            )
        if info.towers and not info.tower and not _keeps_class(roles[name], info):
            yield (
                f"{key}: this {info.architecture} also has {' and '.join(info.towers)} weights, and is trained on text "
                "only and exported as a sequence classifier, which may lack them"
            )


def _keeps_class(role: type[Role], info: ModelInfo) -> bool:
    """Whether the export of a multimodal checkpoint is of the checkpoint's class."""
    is_classifier = str(info.architecture).endswith("ForSequenceClassification")
    return issubclass(role, Policy) or (is_classifier and issubclass(role, Reward))
