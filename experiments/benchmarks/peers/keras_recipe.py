"""A recipe in Keras on TensorFlow, with cached and prefetched input: keras_recipe.py POLICY [xla]

Reads the job from standard input. Prints each epoch's seconds and the last validation accuracy.
"""

import json
import sys
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

LAYERS = {
    "conv": lambda conv, padding="valid": layers.Conv2D(conv, 3, padding=padding),
    "dense": lambda dense: keras.Sequential([layers.Flatten(), layers.Dense(dense)]),
    "batch_norm": lambda batch_norm: layers.BatchNormalization(),
    "dropout": lambda dropout: layers.Dropout(dropout),
    "leaky_relu": lambda leaky_relu: layers.LeakyReLU(leaky_relu),
    "max_pool": layers.MaxPooling2D,
    "relu": layers.ReLU,
}
IMAGENET_RANGE = (np.array([[0], [1]]) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


def build_frozen_mobilenet(job):
    """Load timm's weights, which are stored in the same order."""
    shape = (job["data"]["size"], job["data"]["size"], 3)
    encoder = keras.applications.MobileNetV2(shape, include_top=False, weights=None, pooling="avg")
    arrays = iter(np.load(job["weights"]).values())
    for layer in encoder.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.epsilon = 1e-5
        for weight in layer.weights:
            value = next(arrays)
            weight.assign(
                value if value.ndim == 1 else value.transpose(2, 3, 1, 0).reshape(weight.shape)
            )
    encoder.trainable = False
    return encoder


def create_dataset(job, split):
    data, (low, high) = job["data"], np.float32(job["model"].get("pixel_range", IMAGENET_RANGE))

    def load_image(path, label):
        image = tf.io.decode_image(tf.io.read_file(path), data["channels"], expand_animations=False)
        return tf.image.resize(image, [data["size"]] * 2) * ((high - low) / 255) + low, label

    paths, labels = map(list, zip(*job["images"][split], strict=True))
    images = (
        tf.data.Dataset.from_tensor_slices((paths, labels))
        .map(load_image, tf.data.AUTOTUNE)
        .cache()
    )
    if split == "train":
        images = images.shuffle(len(paths))
    images = images.batch(data["batch_size"])
    for step in job["augment"]["steps"] if split == "train" else []:
        # In the input pipeline, because XLA cannot compile the rotation.
        layer = (
            layers.RandomFlip(step["flip"], dtype="float32")
            if "flip" in step
            else layers.RandomRotation(
                step["rotate"] / 360, interpolation="nearest", dtype="float32"
            )
        )
        images = images.map(lambda x, y, layer=layer: (layer(x), y), tf.data.AUTOTUNE)
    return images.prefetch(tf.data.AUTOTUNE)


def build_compiled_model(job, xla):
    entries = [*job["model"].get("layers", ()), {"dense": job["classes"]}]
    stack = [LAYERS[e]() if isinstance(e, str) else LAYERS[next(iter(e))](**e) for e in entries]
    model = keras.Sequential([build_frozen_mobilenet(job), *stack] if "weights" in job else stack)
    optimizer = getattr(keras.optimizers, job["optimizer"]["_target_"].rpartition(".")[2])
    model.compile(
        optimizer(job["optimizer"]["lr"]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        jit_compile=xla,
    )
    return model


class EpochTimer(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.seconds = []

    def on_epoch_begin(self, epoch, logs=None):
        self.start_time = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds.append(time.perf_counter() - self.start_time)


if __name__ == "__main__":
    job = json.load_image(sys.stdin)
    keras.utils.set_random_seed(job["seed"])
    keras.mixed_precision.set_global_policy(sys.argv[1])
    model = build_compiled_model(job, "xla" in sys.argv)
    history = model.fit(
        create_dataset(job, "train"),
        validation_data=create_dataset(job, "val"),
        epochs=job["trainer"]["max_epochs"],
        callbacks=[timer := EpochTimer()],
        verbose=0,
    )
    print(json.dumps([timer.seconds, history.history["val_accuracy"][-1]]))
