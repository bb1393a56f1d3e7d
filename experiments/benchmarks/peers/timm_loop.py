"""Classify dataset with timm and a DataLoader, with the weights and the head of a fieldguide run.

timm_loop.py RUN DEVICE POLICY reads the job from standard input, and prints the accuracy.
"""

import json
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Dataset


class ImageFileDataset(Dataset):
    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        path, label = self.images[index]
        return self.transform(Image.open(path).convert("RGB")), label


def select_by_prefix(weights, prefix):
    return {key.removeprefix(prefix): x for key, x in weights.items() if key.startswith(prefix)}


def compute_features(encoder, images, depths):
    """Return the features that the run's head was fitted to."""
    if not isinstance(encoder, timm.models.VisionTransformer):
        return encoder(images)
    blocks = [int(depth * len(encoder.blocks)) - 1 for depth in depths]
    tokens, earlier = encoder.forward_intermediates(images, blocks, norm=True, output_fmt="NLC")
    return torch.cat([tokens[:, 0], *(x.mean(1) for x in (tokens[:, 1:], *earlier))], 1)


if __name__ == "__main__":
    job, run, device = json.load(sys.stdin), Path(sys.argv[1]), sys.argv[2]
    name, size = job["model"]["backbone"], job["data"]["size"]
    weights = load_file(run / "model.safetensors", device)
    encoder = timm.create_model(name, num_classes=0, **{"img_size": size} if "vit" in name else {})
    encoder.to(device).eval().load_state_dict(select_by_prefix(weights, "network.encoder."))
    head = select_by_prefix(weights, "network.head.")
    config = timm.data.resolve_model_data_config(encoder) | {"input_size": size, "crop_pct": 1.0}
    images = [image for split in job["images"].values() for image in split]
    dataset, correct_count = ImageFileDataset(images, timm.data.create_transform(**config)), 0
    autocast = torch.autocast(device, torch.bfloat16, enabled=sys.argv[3] == "mixed_bfloat16")
    with torch.inference_mode():
        for batch, labels in DataLoader(dataset, 32, num_workers=2, pin_memory=device == "cuda"):
            with autocast:
                features = compute_features(
                    encoder, batch.to(device), job["model"]["earlier_blocks"]
                )
            logits = (features - head["mean"]) * head["scale"] @ head["linear.weight"].T
            correct_count += ((logits + head["linear.bias"]).argmax(1).cpu() == labels).sum().item()
    print(correct_count / len(images))
