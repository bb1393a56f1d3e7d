"""A user's own tasks, models and callbacks, named through `_target_` in tests."""

import torch
from lightning import Callback
from torch import nn

from fieldguide import ClassificationTask


class PenalizedTask(ClassificationTask):
    def __init__(self, *args, strength=0.1, **kwargs):
        super().__init__(*args, **kwargs)
        self.strength = strength

    def compute_loss(self, outputs, batch):
        _, embeddings = outputs
        penalty = embeddings.square().mean()
        self.log("train/penalty", penalty, on_step=False, on_epoch=True)
        return super().compute_loss(outputs, batch) + self.strength * penalty


class RescalingTask(ClassificationTask):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


class EmbeddingModel(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten())
        self.output = nn.Linear(8, num_classes)

    def forward(self, images):
        embeddings = self.layers(images)
        return self.output(embeddings), embeddings


class FrozenEncoderModel(nn.Module):
    encoded_count = 0

    def __init__(self, num_classes):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveMaxPool2d(1), nn.Flatten()
        self.layers = nn.Sequential(*layers).requires_grad_(False)
        self.head = nn.Linear(8, num_classes)

    def encode(self, images):
        FrozenEncoderModel.encoded_count += len(images)
        return self.layers(images)

    def forward(self, images):
        return self.head(self.encode(images))


class Recorder(Callback):
    """Keeps what the latest job of this process did."""

    latest = None

    def __init__(self):
        Recorder.latest = self
        self.val_labels, self.val_steps, self.gradient_norms, self.lr_ratios = [], [], [], []
        self.step_count = 0

    def on_train_batch_end(self, trainer, task, *_):
        self.step_count = trainer.global_step
        gradients = [p.grad.flatten() for p in task.parameters() if p.grad is not None]
        self.gradient_norms.append(float(torch.cat([torch.zeros(1), *gradients]).norm()))

    def on_validation_batch_start(self, trainer, task, batch, batch_idx, dataloader_idx=0):
        self.val_labels += batch.targets.tolist()
        if not batch_idx:
            self.val_steps.append(trainer.global_step)
            self.validated = {k: v.clone() for k, v in task.classifier.state_dict().items()}
