"""Time fieldguide's LIME beside the `lime` package: python experiments/benchmarks/lime_speed.py

All contenders explain the top label of the same photos with the same weights, the same SLIC call,
the same mask color and 1,000 samples, in float32. Each has a process of its own, because the
allocator's settings hold for a whole process, and each gets an untimed first photo. Segmenting,
fitting and fieldguide's preparation of the network are timed for every photo; imports, loading and
drawing are not. The package is timed at two batch sizes, and the better one counts.
"""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path
from statistics import median

import torch
import yaml
from lime.lime_image import LimeImageExplainer
from skimage import data
from skimage.segmentation import slic

from fieldguide.acceleration.hardware import get_device_name
from fieldguide.cli.process import tune_process
from fieldguide.data.images.decode import Box, load_pixels
from fieldguide.data.images.spec import ImageSpec
from fieldguide.explanations.lime import LimeConfig, fit_lime
from fieldguide.inference.predictor import Predictor
from fieldguide.models.classifier import Classifier, ModelCard

CPU = torch.device("cpu")
SAMPLES = 1000
RECIPE = yaml.safe_load((Path(__file__).parents[1] / "flowers" / "cnn.yaml").read_text())
NETWORKS = {
    "flowers/cnn": (64, "LayerStack", {"layers": RECIPE["model"]["layers"]}),
    "MobileNetV2": (160, "Backbone", {"backbone": "mobilenetv2_100.ra_in1k"}),
}


def create_fieldguide_explainer(classifier):
    predictor = Predictor(classifier, CPU)

    def explain(pixels, samples):
        box = Box(0, 0, len(pixels), len(pixels))
        label = predictor.compute_probabilities(pixels[None]).argmax()
        fit_lime(predictor, pixels, box, [label], LimeConfig(samples=samples))

    return explain


def create_package_explainer(compute_probabilities, batch_size):
    def explain(pixels, samples):
        LimeImageExplainer(random_state=0).explain_instance(
            pixels,
            compute_probabilities,
            top_labels=1,
            hide_color=128,
            num_samples=samples,
            batch_size=batch_size,
            segmentation_fn=lambda image: slic(image, 50, 10, sigma=1, start_label=0),
        )

    return explain


def create_plain_predictor(classifier):
    """Call the network without speed measures, as in the package's own tutorial."""

    @torch.inference_mode()
    def compute_probabilities(images):
        return classifier(torch.from_numpy(images).permute(0, 3, 1, 2)).softmax(1).numpy()

    return compute_probabilities


CONTENDERS = {
    "fieldguide": lambda model, _: create_fieldguide_explainer(model),
    "lime on plain PyTorch": lambda model, n: create_package_explainer(
        create_plain_predictor(model), n
    ),
    "lime on fieldguide's predictor": lambda model, n: create_package_explainer(
        Predictor(model, CPU).compute_probabilities, n
    ),
}


def time_contender(network, contender, batch_size, photos):
    """Return the median wall and CPU seconds for a photo."""
    size, class_name, options = NETWORKS[network]
    torch.manual_seed(0)
    if "fieldguide" in contender:
        tune_process()  # As the command line does.
    card = ModelCard(
        classes=tuple("abcde"),
        image=ImageSpec(size=size),
        network={"_target_": f"fieldguide.models.{class_name}", **options},
    )
    explain = CONTENDERS[contender](Classifier.from_card(card).eval(), batch_size)
    seconds = []
    with Path(os.devnull).open("w") as null_stream, redirect_stderr(null_stream):
        explain(load_pixels(data.rocket(), card.image), 100)
        for photo in (data.chelsea, data.coffee, data.astronaut)[:photos]:
            pixels = load_pixels(photo(), card.image)
            wall, cpu = time.perf_counter(), time.process_time()
            explain(pixels, SAMPLES)
            seconds.append((time.perf_counter() - wall, time.process_time() - cpu))
    return tuple(map(median, zip(*seconds, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, choices=(1, 2, 3), default=3)
    photos = parser.parse_args().photos
    print(f"{get_device_name(CPU)}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Network | Explained by | Seconds | × fieldguide's | CPU seconds | × fieldguide's |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for network in NETWORKS:
            results = {}
            for contender in CONTENDERS:
                sizes = [None] if contender == "fieldguide" else [10, 32]
                trials = [
                    pool.submit(time_contender, network, contender, n, photos).result()
                    for n in sizes
                ]
                results[contender] = [min(times) for times in zip(*trials, strict=True)]
                pairs = zip(results[contender], results["fieldguide"], strict=True)
                cells = " | ".join(
                    f"{seconds:.2f} | {seconds / baseline:.1f}" for seconds, baseline in pairs
                )
                print(f"| {network} | {contender} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
