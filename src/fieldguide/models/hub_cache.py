"""Files in the Hugging Face cache. timm asks the hub about a file even when it is cached."""

from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache

_SAFETENSORS_ALTERNATIVES = {
    "pytorch_model.bin": "model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}


def fetch_hub_config(hub_id: str) -> Path:
    """Return the path of config.json of `hub_id` (OWNER/NAME[@REVISION]), downloaded only once."""
    repository, _, revision = hub_id.partition("@")
    return _find_cached_file(hub_id, "config.json") or Path(
        hf_hub_download(repository, "config.json", revision=revision or None)
    )


def find_cached_weights(pretrained_cfg: dict[str, Any]) -> Path | None:
    """Return the file that timm would download for `pretrained_cfg`, or None if not cached."""
    if not (hub_id := pretrained_cfg.get("hf_hub_id")):
        return None
    filename = pretrained_cfg.get("hf_hub_filename") or "pytorch_model.bin"
    preferred = _SAFETENSORS_ALTERNATIVES.get(filename, filename.replace(".bin", ".safetensors"))
    return _find_cached_file(hub_id, preferred) or _find_cached_file(hub_id, filename)


def _find_cached_file(hub_id: str, filename: str) -> Path | None:
    repository, _, revision = hub_id.partition("@")
    path = try_to_load_from_cache(repository, filename, revision=revision or None)
    return Path(path) if isinstance(path, str) else None
