"""A library's exception, shortened for use in a UserError."""

import textwrap


def summarize_error(error: Exception) -> str:
    """Return the first two lines of the message of `error` as one line, or else its type."""
    text = " ".join(str(error).strip().splitlines()[:2])
    return textwrap.shorten(text, 300, placeholder=" ...") or type(error).__name__
