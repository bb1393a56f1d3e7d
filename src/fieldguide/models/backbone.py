"""A timm network with a linear head: the `pretrained`, `finetune` and `scratch` models."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, validate_call
from timm.models import VisionTransformer
from torch import Tensor, nn

from fieldguide.errors import UserError
from fieldguide.models.layers import Logits
from fieldguide.models.timm_config import (
    BackboneSource,
    PretrainedConfig,
    TimmConfig,
    resolve_backbone,
)
from fieldguide.models.timm_model import create_pretrained_model, create_random_model
from fieldguide.models.weights import hash_weights_directory, hash_weights_file

_REFERENCE_WEIGHT_RMS = 0.015
"""The root mean square of a DINOv2 layer's weights. Some ResNets' are 16 times as large."""


class Head(nn.Module):
    """A linear layer on standardized features, so that one learning rate suits every backbone.

    Args:
        width: The number of features.
        num_classes: The number of logits.
        earlier_width: How many of the features, the last ones, come from earlier blocks.
        init: `solved` has the task fit the layer to the training features before it trains.
    """

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        width: int,
        num_classes: int,
        earlier_width: int = 0,
        init: Literal["solved", "random"] = "solved",
    ) -> None:
        super().__init__()
        self.final_width, self.init = width - earlier_width, init
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.linear = Logits(width, num_classes)

    @property
    def needs_solving(self) -> bool:
        """Whether `init` is `solved`, and neither a solution nor a checkpoint was loaded yet."""
        return self.init == "solved" and bool((self.scale == 1).all())

    def forward(self, features: Tensor) -> Tensor:
        """Map features (N, width) to logits (N, num_classes)."""
        logits: Tensor = self.linear((features - self.mean) * self.scale)
        return logits


class Backbone(nn.Module):
    """A timm encoder and a linear head.

    A pretrained or frozen encoder stays in evaluation mode, with the batch-norm statistics that
    the head was fitted to. A random encoder that trains has nothing to protect: it trains from the
    first epoch at the full learning rate, with live batch norm and a random head.

    Args:
        backbone: A name in timm's registry, `hf-hub:OWNER/NAME` or `local-dir:DIRECTORY`.
        num_classes: The number of logits.
        image_size: The height and width of the input, in pixels.
        pretrained: False gives random weights.
        weights_file: A safetensors or PyTorch file to load instead of the backbone's own weights.
        earlier_blocks: Relative depths at which a vision transformer's mean patch is read too.
        lr_scale: The encoder's learning rate as a fraction of the head's. 0 freezes it.
        frozen_epochs: The number of initial epochs in which only the head trains.
        head_init: `solved`, or `random` for a plain linear probe.
        kwargs: Arguments for `timm.create_model`.
        timm_config: In a saved model, replaces the config.json of the original `backbone`.
    """

    supports_acceleration = True

    @validate_call
    def __init__(
        self,
        backbone: str,
        num_classes: int,
        image_size: int,
        pretrained: bool = True,
        weights_file: str | None = None,
        earlier_blocks: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (),
        lr_scale: NonNegativeFloat = 0.0,
        frozen_epochs: NonNegativeInt = 0,
        head_init: Literal["solved", "random"] = "solved",
        kwargs: dict[str, JsonValue] | None = None,
        timm_config: TimmConfig | None = None,
    ) -> None:
        super().__init__()
        weights_path = Path(weights_file).expanduser() if weights_file else None
        if weights_path and not pretrained:
            raise UserError(
                f"model.weights_file={weights_file} conflicts with model.pretrained=false, which "
                "means random weights. Set model.pretrained=true or model.weights_file=null."
            )
        self.is_from_scratch = lr_scale > 0 and not pretrained
        self.lr_scale, self.frozen_epochs = lr_scale, 0 if self.is_from_scratch else frozen_epochs
        self._is_encoder_paused = False
        self.source = source = _add_model_args(resolve_backbone(backbone, timm_config), kwargs)
        # Whether the encoder came from the cache must not change the head's initial weights.
        with torch.random.fork_rng(devices=[]):
            if pretrained:
                weights_hash = _hash_local_weights(source, weights_path)
                loaded = _load_pretrained_encoder(source, image_size, weights_path, weights_hash)
                encoder, width = copy.deepcopy(loaded)
            else:
                encoder = create_random_model(source, image_size)
                width = _measure_width(encoder, backbone, image_size)
        self.encoder: Any = encoder.requires_grad_(lr_scale > 0)
        self.earlier_blocks = _find_block_indices(earlier_blocks, encoder)
        earlier_width = len(self.earlier_blocks) * getattr(encoder, "embed_dim", 0)
        init = "random" if self.is_from_scratch else head_init
        self.head = Head(width + earlier_width, num_classes, earlier_width, init)
        self.train()

    def encode(self, images: Tensor) -> Tensor:
        """Map images (N, 3, H, W) to features (N, D): the pooled output, and mean patch tokens."""
        is_paused = self.training and self._is_encoder_paused
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_paused):
            return _compute_features(self.encoder, images, self.earlier_blocks)

    def forward(self, images: Tensor) -> Tensor:
        """Map normalized images (N, 3, H, W) to logits (N, num_classes)."""
        logits: Tensor = self.head(self.encode(images))
        return logits

    def classify_feature_map(self, features: Tensor) -> Tensor:
        """Map the output of `encoder.forward_features` to logits, without `earlier_blocks`."""
        logits: Tensor = self.head(_pool_features(self.encoder, features, []))
        return logits

    def compute_feature_maps(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the feature maps that Grad-CAM reads, and the logits (N, num_classes)."""
        stages = [stage["module"] for stage in getattr(self.encoder, "feature_info", ())]
        earlier: list[Tensor] = []
        with ExitStack() as hooks:
            for stage in map(self.encoder.get_submodule, stages[-2:-1]):
                hooks.enter_context(stage.register_forward_hook(lambda _, __, y: earlier.append(y)))
            if self.earlier_blocks:
                return earlier, self(images)
            last = self.encoder.forward_features(images)
        earlier = [y for y in earlier[-1:] if isinstance(y, Tensor) and y.ndim == last.ndim]
        # After a transformer's last block, no patch affects the class token. A cell of a deep
        # CNN's last map covers most of the image, so that map alone mislocates small objects.
        maps = (earlier or [last]) if last.ndim == 3 else [*earlier, last]
        return maps, self.classify_feature_map(last)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and self.is_from_scratch)
        return self

    def set_epoch(self, epoch: int) -> None:
        self._is_encoder_paused = epoch < self.frozen_epochs

    def get_normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.encoder.pretrained_cfg["mean"], self.encoder.pretrained_cfg["std"]

    def get_lr_scales(self) -> dict[nn.Module, float]:
        """`lr_scale` is raised for large weights: Adam's steps do not grow with the weights."""
        if self.is_from_scratch or not self.lr_scale:
            return {}
        weights = (p.detach() for p in self.encoder.parameters() if p.ndim > 1)
        rms = float(torch.stack([weight.square().mean().sqrt() for weight in weights]).median())
        scale = self.lr_scale * max(1, rms / _REFERENCE_WEIGHT_RMS)
        return {self.encoder: min(scale, max(1, self.lr_scale))}

    def no_weight_decay(self) -> set[str]:
        """Return the names that timm exempts from weight decay when training from scratch."""
        names: Any = getattr(self.encoder, "no_weight_decay", set)() if self.is_from_scratch else ()
        return {f"encoder.{name}" for name in names}

    def describe_encoder(self) -> str:
        """Return what determines the features apart from the weights, for the cache's key."""
        return repr((self.source.architecture, self.earlier_blocks, self.source.config))

    def get_portable_config(self) -> dict[str, Any]:
        config = {"backbone": self.source.architecture, "pretrained": False, "weights_file": None}
        if self.source.config is None:
            return config
        return config | {"kwargs": None, "timm_config": self.source.config.model_dump(mode="json")}


def _add_model_args(source: BackboneSource, kwargs: dict[str, JsonValue] | None) -> BackboneSource:
    if not kwargs:
        return source
    config = TimmConfig(
        model_args=(source.config.model_args if source.config else {}) | kwargs,
        pretrained_cfg=PretrainedConfig.model_validate(source.pretrained_cfg, extra="ignore"),
    )
    return replace(source, config=config)


def _compute_features(encoder: Any, images: Tensor, earlier_blocks: list[int]) -> Tensor:
    patches: list[Tensor] = []
    if earlier_blocks:
        tokens, patches = encoder.forward_intermediates(
            images, earlier_blocks, norm=True, output_fmt="NLC"
        )
    else:
        tokens = encoder.forward_features(images)
    return _pool_features(encoder, tokens, patches)


def _pool_features(encoder: Any, tokens: Tensor, patches: list[Tensor]) -> Tensor:
    pooled = encoder.forward_head(tokens, pre_logits=True).flatten(1)
    if tokens.ndim == 3 and (prefix_count := getattr(encoder, "num_prefix_tokens", 0)):
        patches.insert(0, tokens[:, prefix_count:])
    return torch.cat([pooled, *(each.mean(1) for each in patches)], 1)


def _find_block_indices(depths: tuple[float, ...], encoder: nn.Module) -> list[int]:
    """Only timm's plain vision transformer returns its intermediate tokens in this form."""
    if type(encoder) is not VisionTransformer:
        return []
    return sorted({max(0, int(depth * len(encoder.blocks)) - 1) for depth in depths})


def _measure_width(encoder: Any, name: str, image_size: int) -> int:
    try:
        with torch.no_grad():
            images = torch.zeros(1, 3, image_size, image_size)
            return _compute_features(encoder.eval(), images, []).shape[1]
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            f"{name} cannot take images of {image_size} pixels. Try data.size="
            f"{encoder.pretrained_cfg['input_size'][-1]}, the size it was trained at."
        ) from error


def _hash_local_weights(source: BackboneSource, weights_file: Path | None) -> str | None:
    """Return None for the hub's weights, whose path in `source` contains their revision."""
    if weights_file:
        return hash_weights_file(weights_file)
    if source.pretrained_cfg.get("source") == "local-dir":
        return hash_weights_directory(Path(source.pretrained_cfg["file"]))
    return None


@lru_cache(maxsize=1)
def _load_pretrained_encoder(
    source: BackboneSource, image_size: int, weights_file: Path | None, _weights_hash: str | None
) -> tuple[nn.Module, int]:
    """Return the encoder and its width.

    `_weights_hash` is part of the cache key, because a file can change under one name.
    """
    encoder = create_pretrained_model(source, image_size, weights_file)
    return encoder, _measure_width(encoder, source.name, image_size)
