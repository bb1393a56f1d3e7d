"""Numbers and names as text, for reports, tables and summaries."""


def format_percent(fraction: float | None, digits: int = 1) -> str:
    """Return `fraction` with `digits` decimals, or a dash for None. Only 1 gives 100%."""
    if fraction is None:
        return "–"
    return f"{min(fraction, 1 - 10 ** -(digits + 2)) if fraction < 1 else fraction:.{digits}%}"


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return "1 image" or "1,200 images". `plural` defaults to `noun` with an s."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_sample_size(image_count: int, group_count: int | None, noun: str = "image") -> str:
    """Return "600 images from 20 groups", or "600 images" if `group_count` is None or 600."""
    if group_count is None or group_count == image_count:
        return format_count(image_count, noun)
    return f"{format_count(image_count, noun)} from {format_count(group_count, 'group')}"


def format_duration(seconds: float) -> str:
    """Return `seconds` as "8.5 s", "12 min" or "2.5 h"."""
    size, unit = (1, "s") if seconds < 120 else (60, "min") if seconds < 7200 else (3600, "h")
    return f"{seconds / size:.{0 if seconds / size >= 10 else 1}f} {unit}"


def truncate_name(name: str) -> str:
    """Return at most 30 characters. The middle is dropped: related names differ at the end."""
    name = name.encode(errors="replace").decode()  # matplotlib rejects surrogates
    return name if len(name) <= 30 else f"{name[:14]}…{name[-15:]}"
