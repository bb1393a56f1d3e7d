"""The public task and data module under a user's own Trainer."""

from functools import partial

import lightning
import numpy as np
import pytest
import torch
from extensions import FrozenEncoderModel
from sklearn import metrics as sk
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassCohenKappa
from torchvision.ops import sigmoid_focal_loss

from fieldguide import ClassificationTask, ImageDataModule
from fieldguide.models import Backbone
from fieldguide.tasks.features import FeatureExtractor
from fieldguide.tasks.losses import CrossEntropyLoss, FocalLoss

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
FAST_OPTIMIZER = partial(torch.optim.Adam, lr=0.05)


def create_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 3))


@pytest.fixture
def create_trainer(tmp_path):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return partial(lightning.Trainer, accelerator="cpu", default_root_dir=tmp_path, **quiet)


def test_fit_test_predict_and_load_agree_with_scikit_learn(shapes, create_trainer):
    datamodule = ImageDataModule(shapes, size=16, batch_size=8, augment=["flip"], test_fraction=0.4)
    datamodule.setup("fit")
    metrics = {"kappa": MulticlassCohenKappa(3)}
    task = ClassificationTask(create_network(), datamodule.num_classes, metrics=metrics)
    trainer = create_trainer(max_epochs=4)
    trainer.fit(task, datamodule)
    assert "val/kappa" in trainer.validate(task, datamodule, verbose=False)[0]
    (logged,) = trainer.test(task, datamodule, verbose=False)

    path = trainer.checkpoint_callback.best_model_path
    loaded = ClassificationTask.load_from_checkpoint(path, network=create_network())
    logits = torch.cat(trainer.predict(loaded, datamodule))
    labels, predicted = torch.cat([y for _, y in datamodule.test_dataloader()]), logits.argmax(1)
    recalls = sk.recall_score(labels, predicted, average=None)
    expected = {
        "test/accuracy": sk.accuracy_score(labels, predicted),
        "test/loss": sk.log_loss(labels, logits.softmax(1)),
        "test/kappa": sk.cohen_kappa_score(labels, predicted),
        **{
            f"test_accuracy_per_class/{c}": r
            for c, r in zip(datamodule.classes, recalls, strict=True)
        },
    }
    assert logged == pytest.approx(expected, abs=1e-5)


def test_a_plain_dataloader_trains_with_a_scheduler(shapes, create_trainer):
    datamodule = ImageDataModule(shapes, size=16, batch_size=64)
    datamodule.setup()
    ((images, labels),) = datamodule.train_dataloader()
    loader = DataLoader(TensorDataset(images, labels), batch_size=8, shuffle=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR
    task = ClassificationTask(create_network(), 3, optimizer=FAST_OPTIMIZER, scheduler=scheduler)
    trainer = create_trainer(max_epochs=8)
    trainer.fit(task, loader)
    assert trainer.test(task, loader, verbose=False)[0]["test/accuracy"] > 0.9
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0)


@pytest.mark.parametrize("is_plain_loader", [False, True])
def test_a_backbones_head_is_solved_under_a_users_trainer(shapes, create_trainer, is_plain_loader):
    datamodule = ImageDataModule(shapes, size=32)
    datamodule.setup()
    network = Backbone("test_resnet", 3, 32, pretrained=False)
    task = ClassificationTask(network, 3, optimizer=partial(torch.optim.SGD, lr=0))
    trainer = create_trainer(max_epochs=1, enable_checkpointing=False)
    trainer.fit(task, datamodule.train_dataloader() if is_plain_loader else datamodule)
    assert datamodule.features is None
    assert (
        trainer.test(task, datamodule.train_dataloader(), verbose=False)[0]["test/accuracy"] > 0.9
    )


def test_a_users_frozen_encoder_gets_the_feature_cache(shapes, create_trainer):
    counts = []
    for _ in range(2):
        FrozenEncoderModel.encoded_count = 0
        task = ClassificationTask(network := FrozenEncoderModel(3), 3)
        create_trainer(max_epochs=3).fit(task, ImageDataModule(shapes, size=12))
        counts.append(FrozenEncoderModel.encoded_count)
    assert counts == [65, 5]  # five probe images check and identify the encoder
    assert not network.layers[1].running_mean.any()


def test_cached_features_follow_weights_that_change_in_place(shapes):
    datamodule = ImageDataModule(shapes, size=32)
    datamodule.setup()
    classifier = ClassificationTask(Backbone("test_resnet", 3, 32, pretrained=False), 3).classifier
    features = []
    for _ in range(2):
        extractor = FeatureExtractor(classifier.eval(), datamodule.dataset, "32-true")
        features.append(extractor.load_features(np.arange(4)))
        next(classifier.network.encoder.parameters()).neg_()
    assert not np.array_equal(*features)


def test_features_are_not_cached_if_forward_does_more_than_encode_and_head(shapes, create_trainer):
    class NormalizingModel(FrozenEncoderModel):
        def forward(self, images):
            return self.head(nn.functional.normalize(self.encode(images)))

    task, datamodule = ClassificationTask(NormalizingModel(3), 3), ImageDataModule(shapes, size=12)
    trainer = create_trainer(max_epochs=1)
    trainer.fit(task, datamodule)
    during_fit = trainer.callback_metrics["val/loss"]
    assert trainer.validate(task, datamodule, verbose=False)[0]["val/loss"] == pytest.approx(
        during_fit
    )


@pytest.mark.slow
def test_ddp_scores_each_image_once(shapes, create_trainer):
    datamodule = ImageDataModule(shapes, size=16, batch_size=8)
    task = ClassificationTask(create_network(), 3, optimizer=FAST_OPTIMIZER)
    trainer = create_trainer(max_epochs=2, devices=2, strategy="ddp_spawn")
    trainer.fit(task, datamodule)
    (expected,) = create_trainer().validate(task, datamodule, verbose=False)
    assert trainer.callback_metrics["val/loss"] == pytest.approx(expected["val/loss"], abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_losses_match_their_references_on_hard_and_soft_targets(seed):
    torch.manual_seed(seed)
    logits, labels, weight = torch.randn(16, 4), torch.randint(4, (16,)), torch.rand(4)
    for targets in (labels, torch.rand(16, 4).softmax(1)):
        terms = cross_entropy(logits, targets, weight, reduction="none", label_smoothing=0.1)
        for loss in (CrossEntropyLoss(weight, 0.1), FocalLoss(0, weight, 0.1)):
            np.testing.assert_allclose(loss(logits, targets), terms.mean(), rtol=1e-5)
    margins, is_positive = logits[:, 1] - logits[:, 0], labels % 2
    expected = sigmoid_focal_loss(margins, is_positive.float(), -1, 2, reduction="mean")
    np.testing.assert_allclose(FocalLoss(2)(logits[:, :2], is_positive), expected, rtol=1e-5)
