"""What can be done with a quantized checkpoint."""

import copy
import inspect
from contextlib import suppress
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint's weights are quantized."""

    method: str
    dequantizes: bool
    """Whether transformers can turn them into plain weights as it loads them, which can then be trained."""
    obstacle: str | None = None
    """Why they cannot be loaded at all."""


def quantization_settings(config: Any) -> dict[str, Any] | None:
    for each in (config, config.get_text_config()):
        if settings := getattr(each, "quantization_config", None):
            return dict(settings if isinstance(settings, dict) else settings.to_dict())
    return None


def quantization_of(config: Any) -> Quantization | None:
    if not (settings := quantization_settings(config)):
        return None
    from chatflow.models.quiet import quietly  # it imports transformers, which importing chatflow does not

    # bitsandbytes' oldest configs name no method, and neither do MLX's.
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = str(settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "an unnamed method"))
    try:
        with quietly():
            obstacle = _obstacle(settings)
    except (ImportError, ValueError, TypeError) as error:
        obstacle = str(error).strip().partition("\n")[0]
    return Quantization(method, _dequantizes(settings), obstacle)


def dequantizing(config: Any) -> Any:
    """`config`, asking transformers for plain weights if the method can give them.

    Left to itself, transformers decides by the device, so that a model would train on a CPU and not on a GPU.
    """
    if not (settings := quantization_settings(config)) or not _dequantizes(settings):
        return config
    config = copy.deepcopy(config)
    config.quantization_config = settings | {"dequantize": True}
    return config


def _dequantizes(settings: dict[str, Any]) -> bool:
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(settings.get("quant_method"))
    return kind is not None and "dequantize" in inspect.signature(kind).parameters


def _obstacle(settings: dict[str, Any]) -> str | None:
    from transformers.quantizers import AutoHfQuantizer

    if not AutoHfQuantizer.supports_quant_method(settings):
        return "transformers does not know that method"
    asked = settings | ({"dequantize": True} if _dequantizes(settings) else {})
    quantizer = AutoHfQuantizer.from_config(asked, pre_quantized=True)
    # A missing package is an ImportError. The other errors are about devices, which only the workers have.
    with suppress(RuntimeError, ValueError):
        quantizer.validate_environment(device_map=None, weights_only=True)
    return None
