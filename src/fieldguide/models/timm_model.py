"""Builds a timm model without its classifier, with random or with pretrained weights."""

from pathlib import Path
from typing import Any, cast

import timm
from torch import nn

from fieldguide.errors import UserError
from fieldguide.models.error_summary import summarize_error
from fieldguide.models.timm_config import BackboneSource
from fieldguide.models.weights import (
    describe_key_mismatch,
    read_weights_file,
    record_incompatible_keys,
)


def create_random_model(source: BackboneSource, image_size: int) -> nn.Module:
    """Return the network of `source` for images of `image_size` pixels, with random weights."""
    try:
        model = _create_model(source, image_size)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"{source.name} cannot be built for data.size={image_size}: {error}"
        ) from error
    _check_patch_size(model, source.name, image_size)
    return model


def create_pretrained_model(
    source: BackboneSource, image_size: int, weights_file: Path | None
) -> nn.Module:
    """Build a network and load all of its weights, or raise UserError.

    Args:
        source: The backbone.
        image_size: The input size in pixels. Position embeddings are resampled to it.
        weights_file: A file to load instead of the weights that `source` names.

    Returns:
        The network.
    """
    # Told that the weights have a classifier, timm discards it and tolerates other keys.
    classifier = source.pretrained_cfg.get("classifier") or "head"
    overlay: dict[str, Any] = {"num_classes": 1, "classifier": classifier}
    if weights_file:
        overlay |= {"source": None, "state_dict": read_weights_file(weights_file)}
    origin = f"model.weights_file={weights_file}" if weights_file else "The weights file"
    try:
        with record_incompatible_keys():
            model = _create_model(
                source, image_size, pretrained=True, pretrained_cfg_overlay=overlay
            )
    except Exception as error:  # timm's converters raise almost any type for foreign weights
        create_random_model(source, image_size)  # raises if the weights are not the cause
        cause = summarize_error(error)
        if weights_file:
            raise UserError(f"{origin} does not match {source.name}: {cause}") from error
        if path := source.pretrained_cfg.get("file"):
            raise UserError(
                f"Cannot load the weights of {source.name} from {path}: {cause}"
            ) from error
        raise UserError(
            f"Cannot load the weights of {source.name}: {cause}\n"
            "They come from huggingface.co on first use. With no network, "
            "set model.weights_file=FILE, or train from scratch with model=cnn."
        ) from error
    cast(Any, model).pretrained_cfg.pop("state_dict", None)  # a second copy of the weights
    _check_patch_size(model, source.name, image_size)
    # Some of the registry's own files contain more than the image encoder.
    is_registry_file = weights_file is None and source.config is None
    if mismatch := describe_key_mismatch(model, allow_unexpected=is_registry_file):
        raise UserError(
            f"{origin} does not match {source.name}. Tensors: {mismatch}. "
            "Set model.backbone to the architecture that the weights were saved from."
        )
    return model


def _create_model(source: BackboneSource, image_size: int, **options: Any) -> nn.Module:
    model_args = source.config.model_args if source.config else {}
    if model_args:
        # timm reads the grid of the stored position embedding from `pretrained_model_args`.
        options |= {**model_args, "pretrained_model_args": model_args}
    config = source.pretrained_cfg
    is_resized = config["fixed_input_size"] and tuple(config["input_size"][1:]) != (image_size,) * 2
    if is_resized or "img_size" in model_args:
        options["img_size"] = image_size
    options["num_classes"] = 0
    return timm.create_model(source.architecture, pretrained_cfg=config, **options)


def _check_patch_size(model: nn.Module, name: str, image_size: int) -> None:
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", None)
    if isinstance(patch, tuple) and image_size % patch[0]:
        nearest = max(1, round(image_size / patch[0])) * patch[0]
        raise UserError(
            f"{name} has a patch size of {patch[0]} pixels, which does not divide "
            f"data.size={image_size}. Try data.size={nearest}."
        )
