"""What a network with an encoder needs before it trains: cached features and a solved head."""

import hashlib
import inspect
import json
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import Tensor

from fieldguide.data.datamodule import ImageDataModule
from fieldguide.data.images.spec import ImageSpec
from fieldguide.models.classifier import Classifier
from fieldguide.tasks import linear_probe
from fieldguide.tasks.features import FeatureExtractor
from fieldguide.terminal import show_progress

if TYPE_CHECKING:
    from fieldguide.tasks.classification import ClassificationTask


class EncoderSetup(Callback):
    """Calls `prepare_encoder` under any Trainer, and solves the head from any other DataLoader."""

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        datamodule = getattr(trainer, "datamodule", None)
        self._owns_features = (
            isinstance(datamodule, ImageDataModule) and datamodule.features is None
        )
        if self._owns_features:
            assert datamodule is not None
            prepare_encoder(pl_module, datamodule, trainer.precision)

    @torch.no_grad()
    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        classifier, loader = pl_module.classifier, trainer.train_dataloader
        if not getattr(classifier.head, "needs_solving", False) or loader is None:
            return
        device = pl_module.device
        pairs = [(classifier.encode(b[0].to(device)).float(), b[1].to(device)) for b in loader]
        features, targets = map(torch.cat, zip(*pairs, strict=True))
        labels = targets if targets.ndim == 1 else targets.argmax(1)
        with torch.enable_grad():
            solved = linear_probe.solve_head(
                classifier.head, features[None], labels, pl_module.class_weights
            )
        classifier.head.load_state_dict(trainer.strategy.broadcast(solved.state))

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if vars(self).pop("_owns_features", False):
            # The data module may serve another model next.
            trainer.datamodule.features = None  # type: ignore[attr-defined]


def prepare_encoder(
    task: "ClassificationTask", datamodule: ImageDataModule, precision: str, solve: bool = True
) -> Tensor | None:
    """Give `datamodule` a frozen encoder's features, and `solve` a head that needs it.

    Returns:
        If the head was solved with enough images, logits (training images, classes), each from a
        head that was fitted without that image's group. Otherwise None.
    """
    classifier, dataset = task.classifier, datamodule.dataset
    head: Any = classifier.head if classifier.has_encoder else None
    solve = solve and getattr(head, "needs_solving", False)
    if not (solve or task.uses_cached_features):
        return None
    was_training = classifier.training
    if not (classifier.supports_acceleration or _is_split_exact(classifier.eval(), dataset.spec)):
        classifier.train(was_training).has_encoder = False
        return None
    extractor = FeatureExtractor(classifier.eval(), dataset, precision)
    if task.uses_cached_features:
        used_indices = np.concatenate(list(dataset.split_indices.values()))
        datamodule.features = extractor.load_features(used_indices)
    held_out = None
    if solve:
        arrays = _load_solution(task, datamodule, extractor)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        held_out = tensors.pop("held_out", None)
        head.load_state_dict(tensors)
    classifier.train(was_training)
    return held_out


@torch.no_grad()
def _is_split_exact(classifier: Classifier, spec: ImageSpec) -> bool:
    """A user's module may have `encode` and `head`, and still compute something between them."""
    images = torch.rand(2, spec.channels, spec.size, spec.size, generator=torch.Generator())
    features = classifier.encode(images := images.to(classifier.scale.device))
    try:
        return classifier(features).allclose(classifier(images), atol=1e-4) and features.ndim == 2
    except (RuntimeError, AttributeError):
        return False


def _load_solution(
    task: "ClassificationTask", datamodule: ImageDataModule, extractor: FeatureExtractor
) -> dict[str, Any]:
    """Without augmentation the solution depends on neither seed nor optimizer, and is cached."""
    dataset, weights, augmentation = datamodule.dataset, task.class_weights, datamodule.augmentation
    is_augmented = augmentation is not None and task.classifier.has_frozen_encoder
    key = dataset.fingerprint, dataset.groups.tolist(), weights is None or weights.tolist()
    digest = hashlib.sha256(json.dumps([inspect.getsource(linear_probe), key]).encode())
    name = f"{digest.hexdigest()[:32]}-head"
    if not is_augmented and (arrays := extractor.store.read(name)):
        return arrays

    indices, features = dataset.split_indices["train"], datamodule.features
    views = [(extractor.load_features(indices) if features is None else features)[indices]]
    if is_augmented:
        assert augmentation is not None
        # The solution determines most of the head, so it must see the augmentation too.
        with show_progress("Computing augmented features", len(indices)) as advance:
            views.append(extractor.compute_features(indices, advance, lambda x: augmentation(x)[0]))
    inputs, labels, groups = (
        torch.from_numpy(array).to(task.device)
        for array in (np.stack(views), dataset.labels[indices], dataset.groups[indices])
    )
    head: Any = task.classifier.head
    state, held_out = linear_probe.solve_head(head, inputs, labels, weights, groups)
    tensors = state if held_out is None else {**state, "held_out": held_out}
    arrays = {key: tensor.cpu().numpy() for key, tensor in tensors.items()}
    if not is_augmented:
        extractor.store.write(name, **arrays)
    return arrays
