"""The one step that applies speed measures. The config key `accelerate` selects them."""

from collections.abc import Sequence

import torch

from fieldguide.acceleration.folding import fold_batch_norm
from fieldguide.acceleration.pooled_conv import run_with_pooled_conv
from fieldguide.acceleration.winograd import enable_winograd
from fieldguide.errors import UserError, suggest_name
from fieldguide.models.classifier import Classifier

MEASURES = ("channels_last", "folding", "masking", "pooled_conv", "winograd")
Measures = bool | Sequence[str]
"""True for all of `MEASURES`, False for none, or a selection of them."""


def accelerate(classifier: Classifier, measures: Measures = True) -> None:
    """Speed up a classifier in place. A second call adds measures, and removes none.

    The state dict keeps its keys, and the outputs change only by rounding.

    Args:
        classifier: On the CPU. If its encoder is in evaluation mode, it must stay in that mode.
            It is left unchanged unless it `supports_acceleration`.
        measures: The measures to apply. An unknown name raises UserError.
    """
    names = (MEASURES if measures else ()) if isinstance(measures, bool) else measures
    for name in names:
        if name not in MEASURES:
            hint = suggest_name(name, MEASURES)
            raise UserError(f"accelerate has '{name}', not one of {', '.join(MEASURES)}.{hint}")
    if not classifier.supports_acceleration:
        return
    network = classifier.network
    encoder = getattr(network, "encoder", None)
    if "folding" in names and encoder is not None and not encoder.training:
        size = classifier.card.image.size
        fold_batch_norm(encoder, torch.zeros(1, 3, size, size))
    if "winograd" in names:
        enable_winograd(network)
    if "pooled_conv" in names and hasattr(network, "run_layers"):
        vars(network)["run_layers"] = run_with_pooled_conv
    if "masking" in names:
        vars(classifier)["uses_masking"] = True  # Read by `compute_masked_logits`.
    if "channels_last" in names:
        classifier.layout = torch.channels_last
        classifier.to(memory_format=classifier.layout)
