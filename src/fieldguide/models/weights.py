"""Reads a backbone's weights, and verifies that timm loads all of them."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from safetensors.torch import load_file
from timm.models import clean_state_dict, load_state_dict
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fieldguide.errors import UserError

_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".tar")
_LISTED_KEY_COUNT = 3
_incompatible_keys: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def hash_weights_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`. Raise UserError if it cannot be read."""
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read model.weights_file={path}: {error.strerror}.") from error


def hash_weights_directory(directory: Path) -> str:
    """Return one SHA-256 for the names and contents of the weights files in `directory`."""
    files = sorted(file for file in directory.iterdir() if file.suffix in _WEIGHTS_SUFFIXES)
    digests = [(file.name, hash_weights_file(file)) for file in files if file.is_file()]
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def read_weights_file(path: Path) -> dict[str, Any]:
    """Read a safetensors or PyTorch file without executing code from it.

    Args:
        path: The file. Its suffix does not matter: files in the hub's cache have none.

    Returns:
        The state dict, without a checkpoint's wrapper and without `module.` prefixes.
    """
    try:
        with path.open("rb") as stream:
            is_safetensors = stream.read(9)[8:] == b"{"  # a JSON header follows its 8-byte length
        with warnings.catch_warnings(action="ignore"):
            state_dict = (
                clean_state_dict(load_file(path))
                if is_safetensors
                else load_state_dict(str(path), weights_only=True)
            )
    except Exception as error:  # the unpickler raises almost any type for a damaged file
        raise UserError(
            f"model.weights_file={path} is damaged, or is not a safetensors or PyTorch file that "
            "contains only tensors. Copy it again, or save the model's state_dict() alone."
        ) from error
    if not state_dict:
        raise UserError(f"model.weights_file={path} contains no tensors.")
    return state_dict


@contextmanager
def record_incompatible_keys() -> Iterator[None]:
    """Keep the result of `load_state_dict` for modules built in this context.

    timm builds a model, converts the weights and loads them non-strictly in one call, and discards
    that result. `describe_key_mismatch` reads it.
    """
    with ExitStack() as hooks:

        def attach_hook(parent: nn.Module, _name: str, _child: nn.Module) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(_store_incompatible_keys))

        hooks.enter_context(register_module_module_registration_hook(attach_hook))
        yield


def _store_incompatible_keys(module: nn.Module, keys: Any) -> None:
    _incompatible_keys[module] = keys


def describe_key_mismatch(model: Any, allow_unexpected: bool) -> str:
    """Name the tensors that were not loaded.

    Args:
        model: A timm model that was built and loaded under `record_incompatible_keys`.
        allow_unexpected: Accept tensors that `model` lacks. A classifier's are always accepted.

    Returns:
        A description, or an empty string if the weights were loaded completely.
    """
    if (keys := _incompatible_keys.get(model)) is None:
        return ""  # timm's loader for JAX files copies each tensor itself, and fails if it cannot
    classifiers = model.pretrained_cfg.get("classifier") or ()
    classifiers = (classifiers,) if isinstance(classifiers, str) else classifiers
    heads = {"head", "fc", "classifier", "AuxLogits", *(c.partition(".")[0] for c in classifiers)}
    unexpected = [key for key in keys.unexpected_keys if key.partition(".")[0] not in heads]
    mismatches = {
        "missing": keys.missing_keys,
        "unexpected": [] if allow_unexpected else unexpected,
    }
    return "; ".join(
        f"{len(names)} {kind} ({', '.join(names[:_LISTED_KEY_COUNT])}"
        f"{', ...' if len(names) > _LISTED_KEY_COUNT else ''})"
        for kind, names in mismatches.items()
        if names
    )
