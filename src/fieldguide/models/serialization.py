"""A classifier in one safetensors file, which loads without running third-party code."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save

from fieldguide.errors import UserError
from fieldguide.files import write_atomically
from fieldguide.models.classifier import Classifier, ModelCard
from fieldguide.models.error_summary import summarize_error
from fieldguide.models.protocols import HasPortableConfig

_CARD_KEY = "fieldguide"
_BUNDLED_TARGETS = ("fieldguide.models.LayerStack", "fieldguide.models.Backbone")


def save_classifier(classifier: Classifier, path: Path) -> None:
    """Write the weights and the card of `classifier` to `path`, atomically."""
    card = classifier.card
    if isinstance(classifier.network, HasPortableConfig):
        config = card.network | classifier.network.get_portable_config()
        card = card.model_copy(update={"network": config})
    weights = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in classifier.state_dict().items()
    }
    with write_atomically(path) as partial_path:
        # `save_file` would make the file unreadable to the rest of a group.
        partial_path.write_bytes(save(weights, metadata={_CARD_KEY: card.model_dump_json()}))


def load_classifier(path: Path, trust: bool = False) -> Classifier:
    """Open a saved classifier. Raise UserError if the file is missing or damaged.

    Args:
        path: A file that `save_classifier` wrote.
        trust: Allow a model that imports code from outside fieldguide or reads other files.

    Returns:
        The classifier, on the CPU and in evaluation mode.
    """
    try:
        with safe_open(path, "pt") as file:
            card = ModelCard.model_validate_json((file.metadata() or {}).get(_CARD_KEY, ""))
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except Exception as error:  # safetensors, torch and pydantic each have their own types
        raise UserError(f"{path} is missing or damaged. Copy the run directory again.") from error
    is_bundled = _is_bundled(card.network)
    if not trust and not is_bundled:
        raise UserError(
            f"This run's model, {card.network.get('_target_')}, would run code from outside "
            "fieldguide. If you trust it, pass --trust (in Python, trust=True)."
        )
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            classifier = Classifier.from_card(card)
    except Exception as error:
        if not is_bundled:
            raise  # the user needs the traceback of their own code
        raise UserError(
            f"{path} is damaged, or needs a newer fieldguide or timm. "
            f"Its model cannot be built: {summarize_error(error)}"
        ) from error
    try:
        classifier.load_state_dict(migrate_state_dict(weights, classifier))
    except RuntimeError as error:
        raise UserError(
            f"The weights in {path} do not fit {card.network['_target_']} as it is now defined."
        ) from error
    return classifier.eval()


def migrate_state_dict(state: dict[str, Any], module: torch.nn.Module) -> dict[str, Any]:
    """Return `state` with the keys of `module`. Run format 1 named a backbone's encoder `body`."""
    keys = module.state_dict().keys()
    return {
        key if key in keys else key.replace("network.body.", "network.encoder.", 1): value
        for key, value in state.items()
    }


def _is_bundled(network: dict[str, Any]) -> bool:
    options = {key: value for key, value in network.items() if key != "_target_"}
    # A hub address or a weights file would be fetched or unpickled.
    loads_files = "backbone" in options and (
        ":" in str(options["backbone"])
        or options.get("pretrained") is not False
        or options.get("weights_file") is not None
    )
    return network.get("_target_") in _BUNDLED_TARGETS and not loads_files and _is_plain(options)


def _is_plain(node: Any) -> bool:
    """Return whether `node` is free of `_target_`, `_args_` and Hydra's other special keys."""
    if isinstance(node, dict):
        return all(not key.startswith("_") and _is_plain(value) for key, value in node.items())
    return all(map(_is_plain, node)) if isinstance(node, list) else True
