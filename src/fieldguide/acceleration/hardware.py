"""Selects the device and the precision."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from fieldguide.errors import UserError

_AUTOCAST_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
PRECISIONS = ("32-true", *_AUTOCAST_TYPES)
_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


def choose_device(accelerator: str = "auto", index: int = 0) -> torch.device:
    """Return the device for `accelerator`. Raise UserError if it is unknown or unavailable.

    Args:
        accelerator: `auto`, `cpu`, `cuda`, `gpu` or `mps`. `auto` never selects the untested MPS.
        index: The index of the CUDA device.
    """
    if accelerator not in ("auto", "cpu", "cuda", "gpu", "mps"):
        raise UserError(f"The accelerator is auto, cpu or cuda (or mps), not '{accelerator}'.")
    if accelerator == "mps" and torch.backends.mps.is_available():
        return torch.device("mps")
    if accelerator not in ("cpu", "mps") and torch.cuda.is_available():
        return torch.device("cuda", index)
    if accelerator not in ("auto", "cpu"):
        backend = "MPS" if accelerator == "mps" else "CUDA"
        raise UserError(f"PyTorch finds no {backend} GPU. Set the accelerator to auto or cpu.")
    return torch.device("cpu")


def choose_precision(device: torch.device, requested: str = "auto") -> str:
    """Return one of `PRECISIONS`. Raise UserError if `device` does not support `requested`.

    Args:
        device: The device that computes. MPS supports only float32.
        requested: `auto` selects half precision only where it is native: emulation is slower.
    """
    supported = PRECISIONS[:1] if device.type == "mps" else PRECISIONS
    if requested != "auto":
        if (precision := _ALIASES.get(requested, requested)) not in supported:
            raise UserError(f"The precision is auto, {', '.join(supported)}, not '{requested}'.")
        return precision
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16-mixed" if is_native else "16-mixed"
    is_native = device.type == "cpu" and _get_cpu_capability("avx512_bf16")
    return "bf16-mixed" if is_native else "32-true"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Return torch's autocast context on `device` for `precision`, one of `PRECISIONS`."""
    dtype = _AUTOCAST_TYPES.get(precision)
    return torch.autocast(device.type, dtype=dtype, enabled=dtype is not None)


def get_device_name(device: torch.device) -> str:
    """Return the product name of `device`, or its type if torch does not report one."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str((device.type == "cpu" and _get_cpu_capability("cpu_name")) or device.type)


def _get_cpu_capability(name: str) -> Any:
    """Return None on versions of torch that lack `get_capabilities`."""
    get_capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)
    return get_capabilities().get(name)
