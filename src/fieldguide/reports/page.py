"""Render a template as one self-contained HTML file."""

import re
from base64 import b64encode
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fieldguide.files import write_atomically
from fieldguide.formatting import format_count, format_duration, format_percent, format_sample_size
from fieldguide.reports import findings
from fieldguide.reports.thumbnails import MAX_DUPLICATE_THUMBNAILS, PNG_SIGNATURE


def _encode_data_uri(image: bytes) -> str:
    subtype = "png" if image.startswith(PNG_SIGNATURE) else "jpeg"
    return f"data:image/{subtype};base64,{b64encode(image).decode()}"


def _add_word_breaks(name: str) -> Markup:
    """Let a long name such as `Quercus_Castaneifolia` wrap after an underscore."""
    return Markup("<wbr>").join(re.split("(?<=_)", name) if len(name) > 12 else [name])


_ENVIRONMENT = Environment(
    loader=PackageLoader("fieldguide.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    percent=format_percent,
    quantity=format_count,
    sample_size=format_sample_size,
    duration=format_duration,
    number="{:,}".format,
    data_uri=_encode_data_uri,
    word_breaks=_add_word_breaks,
    yaml=partial(yaml.safe_dump, sort_keys=False, allow_unicode=True),
)
_ENVIRONMENT.globals.update(findings=findings, max_duplicate_thumbnails=MAX_DUPLICATE_THUMBNAILS)


def write_page(path: Path, template: str, **context: Any) -> Path:
    """Render the file `template` with the variables `context` to `path`, and return `path`."""
    html = _ENVIRONMENT.get_template(template).render(context)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, "utf-8", errors="replace")  # paths may hold surrogates
    return path
