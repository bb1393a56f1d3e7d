"""Images that resemble those of the same patient without being duplicates of them."""

import numpy as np
from PIL import Image
from synthetic_images import save_image


def make_patient_image(patient, index, size=48):
    """A texture of its own, in a color that only the patient determines."""
    color = np.random.default_rng([0, patient]).integers(50, 206, 3)
    texture = np.random.default_rng([1, patient, index]).integers(-25, 26, (12, 12, 1))
    image = Image.fromarray((color + texture).astype(np.uint8))
    return image.resize((size, size), Image.Resampling.BICUBIC)


def write_patients(root, template, patients=range(20), indices=range(4)):
    """Save each image at `template`, and return each path's patient. Labels carry no signal."""
    patient_by_path = {}
    for patient in patients:
        for index in indices:
            unique = np.random.default_rng([2, patient, index]).integers(10**9)
            fields = {"label": "ab"[patient % 2], "patient": patient, "index": index}
            path = template.format(**fields, unique=unique)
            save_image(make_patient_image(patient, index), root / path)
            patient_by_path[path] = patient
    return patient_by_path
