"""The consoles and progress bars that all commands use."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Markup is off so that a class or a path such as `[red]` prints as it is.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
# Progress bars and log messages go to stderr, so that results can be piped.
stderr_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


@contextmanager
def show_progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a transient bar of `total` steps (None if unknown). Yield a function to advance it."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=stderr_console,
        transient=True,
        refresh_per_second=4,
        disable=not (stderr_console.is_terminal or stderr_console.is_jupyter),
    )
    with bar:
        yield partial(bar.advance, bar.add_task(description, total=total))


def format_shell_path(path: Path) -> str:
    """Return `path` quoted for a shell, and relative if it is below the working directory."""
    cwd = Path.cwd()
    return shlex.quote(str(path.relative_to(cwd) if path.is_relative_to(cwd) else path))
