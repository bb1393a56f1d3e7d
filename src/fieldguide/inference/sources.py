"""Expand and decode the images that a caller passes."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fieldguide.data.images.decode import ImageSource, UnreadableImageError, load_pixels
from fieldguide.data.images.spec import ImageSpec
from fieldguide.data.sources.discovery import iter_image_files
from fieldguide.errors import UserError

StrPath = str | os.PathLike[str]
Images = ImageSource | Iterable["Images"]
Decoded = NDArray[np.uint8] | UserError


def iterate_named_sources(images: Images) -> Iterator[tuple[str, ImageSource | UserError]]:
    """Yield each image with its display name, and an error for a path that has no images."""
    for number, source in enumerate(_flatten_images(images), 1):
        if not isinstance(source, str | os.PathLike):
            yield f"image {number}", source
            continue
        try:
            files = iter_image_files([source])
            yield next(files)
            yield from files
        except StopIteration:
            yield os.fspath(source), UnreadableImageError(os.fspath(source), "it holds no images")
        except UserError as error:
            yield os.fspath(source), error


def decode_ahead(
    images: Images, spec: ImageSpec, prefetch_count: int
) -> Iterator[tuple[str, Decoded]]:
    """Yield each name with its pixels (size, size, channels) or error, prefetched in threads."""

    def decode(source: ImageSource | UserError) -> Decoded:
        try:
            return source if isinstance(source, UserError) else load_pixels(source, spec)
        except UserError as error:
            return error

    queue: deque[tuple[str, Future[Decoded]]] = deque()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for name, source in iterate_named_sources(images):
            queue.append((name, future := pool.submit(decode, source)))
            if not isinstance(source, os.PathLike):
                future.result()  # The caller may close the image or refill the array next.
            if len(queue) > prefetch_count:
                name, future = queue.popleft()
                yield name, future.result()
        yield from ((name, future.result()) for name, future in queue)


def _flatten_images(images: Images) -> Iterator[ImageSource]:
    if isinstance(images, np.ndarray):
        is_batch = images.ndim == 4 or images.dtype.kind in "OU"
        yield from _flatten_images(list(images)) if is_batch else [images]
    elif isinstance(images, str | os.PathLike | Image.Image):
        yield images
    elif isinstance(images, Iterable) and not isinstance(images, bytes | torch.Tensor):
        for image in images:
            yield from _flatten_images(image)
    else:
        raise UserError(
            "An image is a path, a PIL image or a NumPy array of shape (height, width, channels), "
            f"not {type(images).__name__}."
        )
