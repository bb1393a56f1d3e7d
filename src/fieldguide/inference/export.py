"""The `export` command: a run as an ONNX model that needs nothing of fieldguide."""

import io
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from fieldguide.data.images.decode import load_pixels
from fieldguide.errors import UserError
from fieldguide.inference.predictor import load
from fieldguide.inference.sources import StrPath
from fieldguide.models.classifier import Classifier, ModelCard
from fieldguide.runs.directory import RunDirectory, report_damage
from fieldguide.runs.outputs import OutputDirectory, check_named_file, report_write_errors

_TOLERANCE = 1e-3
"""The maximum difference between ONNX Runtime's and torch's probabilities."""
_MAX_CHECKED_IMAGES = 16
_DEFAULT_NAME = "model.onnx"
_RESIZE_RULES = {
    "squash": "stretch the image to size x size",
    "pad": "scale the longer side to size, center, and fill with the median color of the border",
    "crop": "scale the shorter side to size, and keep the central square",
}


@dataclass(frozen=True)
class ExportResult:
    """An exported model, and how closely ONNX Runtime matched torch on it."""

    path: Path
    checked_image_count: int
    max_difference: float
    weights_path: Path | None = None
    """The second file of a model with over 1.5 GiB of weights."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __rich__(self) -> str:
        weights = f" and its weights, {self.weights_path}" if self.weights_path else ""
        return (
            f"Wrote {self.path}{weights}\n"
            f"On {self.checked_image_count} of the run's images, ONNX Runtime's "
            f"probabilities differ from torch's by at most {self.max_difference:.1e}."
        )


class _CalibratedClassifier(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> Tensor:
        return torch.softmax(self.classifier(images) / self.classifier.card.temperature, 1)


def export(run: StrPath, out: StrPath | None = None, *, trust: bool = False) -> ExportResult:
    """Write a run's model as ONNX, if ONNX Runtime reproduces torch's probabilities with it.

    The model maps `images` (batch, channels, size, size), from 0 to 1, to `probabilities`
    (batch, class_count).

    Args:
        run: The run directory.
        out: The `.onnx` file. The default is `model.onnx` in the run directory.
        trust: Allow a model whose code is outside fieldguide.

    Returns:
        The paths written and the measured difference. It is usable as a path.
    """
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise UserError(
            'Export needs the onnx extra. In the fieldguide clone, run: pip install ".[onnx]"'
        ) from error
    run = RunDirectory.open(run)
    named_path = None if out is None else check_named_file(out, suffix=".onnx")
    predictor = load(run, trust=trust, device="cpu")
    with report_damage(run):
        thumbnails = islice(run.read_thumbnails().values(), _MAX_CHECKED_IMAGES)
    pixels = np.stack([load_pixels(Image.open(io.BytesIO(p)), predictor.spec) for p in thumbnails])
    images = predictor.to_batch(pixels).contiguous() / 255
    model = _CalibratedClassifier(predictor.classifier).eval()
    expected = model(images).numpy()

    directory = OutputDirectory(run.path, [_DEFAULT_NAME] * (run.metrics().format == 1))
    reservation = nullcontext(named_path) if named_path else directory.reserve(_DEFAULT_NAME)
    with reservation as path, report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The model refers to its weights file by name, so both are staged under their final names.
        with TemporaryDirectory(prefix=".export-", dir=path.parent) as staging_directory:
            staged_path = Path(staging_directory, path.name)
            _write_onnx(model, images, staged_path)
            if not (difference := _measure_difference(staged_path, images, expected)) <= _TOLERANCE:
                raise UserError(
                    f"The ONNX model's probabilities differ from torch's by {difference:.2g}, so "
                    "it was not written. Use `fieldguide predict`, or train another model."
                )
            weights_path = _move_export(staged_path, path)
    return ExportResult(path, len(images), difference, weights_path)


def _measure_difference(path: Path, images: Tensor, expected: NDArray[np.float32]) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    # Two batch sizes, to check that the dimension is dynamic.
    differences = [
        abs(session.run(None, {"images": images[:n].numpy()})[0] - expected[:n]).max()
        for n in (1, len(images))
    ]
    return float(np.max(differences))


def _move_export(staged_path: Path, path: Path) -> Path | None:
    """Move the model to `path`, and return the path of its weights file if torch wrote one."""
    weights_path = path.with_name(f"{path.name}.data")
    staged_weights = staged_path.with_name(weights_path.name)
    # In this order, an interruption never leaves a model beside the weights of another.
    if os.path.lexists(weights_path):
        if _references_weights(path, weights_path.name):
            weights_path.unlink()
        elif staged_weights.exists():
            raise UserError(
                f"This model needs the weights file {weights_path}, which exists and does not "
                f"belong to {path.name}. Move that file, or give another --out."
            )
    staged_path.replace(path)
    return staged_weights.replace(weights_path) if staged_weights.exists() else None


def _references_weights(path: Path, filename: str) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load(path, load_external_data=False).graph
    except (OSError, DecodeError):
        return False
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    return any((entry.key, entry.value) == ("location", filename) for entry in entries)


def _write_onnx(model: _CalibratedClassifier, images: Tensor, path: Path) -> None:
    # ONNX has no memory layouts, and torch would make a batch size of 1 static.
    model.classifier.layout = torch.contiguous_format
    model.to(memory_format=torch.contiguous_format)
    with _suppress_messages():
        try:
            program = torch.onnx.export(
                model,
                (images[[0, -1]],),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0][:160]
            raise UserError(
                f"torch cannot write this model as ONNX: {cause}\n"
                "Use `fieldguide predict`, or train another model."
            ) from error
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        program.model.metadata_props.update(_build_metadata(model.classifier.card))
        program.save(path, external_data=False)


def _build_metadata(card: ModelCard) -> dict[str, str]:
    spec = card.image
    mode = "RGB" if spec.channels == 3 else "gray"
    fields = {
        "classes": card.classes,
        **spec.model_dump(exclude_none=True),
        "resize_rule": f"turn upright by EXIF, {_RESIZE_RULES[spec.resize]} (Pillow's bicubic)",
        "input": f"float32, (batch, {spec.channels}, {spec.size}, {spec.size}), {mode}, 0 to 1",
        "temperature": card.temperature,
    }
    return {key: v if isinstance(v, str) else json.dumps(v) for key, v in fields.items()}


@contextmanager
def _suppress_messages() -> Iterator[None]:
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
