"""An encoder's features for each image, computed once and cached."""

import hashlib
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fieldguide.acceleration.hardware import autocast
from fieldguide.cache_store import CacheStore
from fieldguide.data.datamodule import to_channels_first
from fieldguide.data.dataset import PreparedDataset
from fieldguide.data.images.signatures import Indices
from fieldguide.models.classifier import Classifier
from fieldguide.terminal import show_progress

_VERSION = 3
"""Increment it when the same file and config would give other features."""
_IMAGES_PER_SHARD = 1024


class FeatureExtractor:
    """Runs the encoder of `classifier`, which must be in evaluation mode, on its current device.

    Args:
        classifier: One that `has_encoder`.
        dataset: The images.
        precision: As Lightning's Trainer names it.
    """

    def __init__(self, classifier: Classifier, dataset: PreparedDataset, precision: str) -> None:
        self.classifier, self.dataset, self.precision = classifier, dataset, precision
        self.device = classifier.scale.device
        key = _VERSION, dataset.spec, precision, self.device.type, *self._identify_encoder()
        self.store = CacheStore("features", *map(repr, key))

    def load_features(self, indices: Indices) -> NDArray[np.float32]:
        """Return features (samples, D) for the data set, of which those at `indices` are filled.

        They are keyed by the image's content, so an added or changed file costs only itself, and
        a job that is killed keeps the shards that it finished.
        """
        digests = self.dataset.digests
        missing = dict(zip(digests[indices].tolist(), indices.tolist(), strict=True))
        found: dict[bytes, NDArray[np.float32]] = {}
        with self.store.lock():
            for name in self.store.list_names("shard"):
                # Reading only the digests first spares the shards of other data sets.
                listing = self.store.read(name, "digests")
                is_needed = listing and not missing.keys().isdisjoint(listing["digests"].tolist())
                if is_needed and (shard := self.store.read(name)):
                    found.update(zip(shard["digests"].tolist(), shard["features"], strict=True))
            pending = np.array(
                [i for digest, i in missing.items() if digest not in found], np.int64
            )
            with show_progress("Computing features", len(pending)) as advance:
                for start in range(0, len(pending), _IMAGES_PER_SHARD):
                    part = pending[start : start + _IMAGES_PER_SHARD]
                    values = self.compute_features(part, advance)
                    name = f"{uuid.uuid4().hex}-shard"
                    self.store.write(name, digests=digests[part], features=values)
                    found.update(zip(digests[part].tolist(), values, strict=True))
        features = np.zeros((len(digests), len(next(iter(found.values())))), np.float32)
        for index, digest in zip(indices.tolist(), digests[indices].tolist(), strict=True):
            features[index] = found[digest]
        return features

    def compute_features(
        self,
        indices: Indices,
        advance: Callable[[float], None],
        transform: Callable[[Tensor], Tensor] = lambda images: images,
    ) -> NDArray[np.float32]:
        """Return the features (len(indices), D) of the images after `transform`, uncached."""
        batch_size = 16 if self.device.type == "cpu" else 128
        starts = range(0, len(indices), batch_size)
        pixels = (np.asarray(self.dataset.pixels[indices[i : i + batch_size]]) for i in starts)
        batches = (transform(to_channels_first(each).to(self.device)) for each in pixels)
        parts = []
        for features in map(self._encode_batch, batches):
            parts.append(features)
            advance(len(features))
        return np.concatenate(parts)

    def _encode_batch(self, images: Tensor) -> NDArray[np.float32]:
        with torch.no_grad(), autocast(self.device, self.precision):
            return self.classifier.encode(images).float().cpu().numpy()

    def _identify_encoder(self) -> tuple[Any, ...]:
        """Hash the weights too: a name does not tell local files or random weights apart."""
        network: Any = self.classifier.network
        digest = hashlib.sha256()
        for name, tensor in network.state_dict().items():
            if not name.startswith("head."):
                digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        weights = digest.hexdigest()
        if hasattr(network, "describe_encoder"):
            return weights, network.describe_encoder()
        # The code of a user's encoder can change too, which its output on a fixed image shows.
        spec, generator = self.dataset.spec, torch.Generator().manual_seed(0)
        probe = torch.rand(1, spec.channels, spec.size, spec.size, generator=generator)
        return weights, self._encode_batch(probe.to(self.device)).tobytes()
