"""Objects from config entries: a named step in a list, or a `_target_`."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from fieldguide.errors import UserError, suggest_name
from fieldguide.interpolation import escape_interpolation, map_strings

T = TypeVar("T")
StepConfig = str | Mapping[str, Any]


def parse_step(
    entry: StepConfig, known: Mapping[str, object], kind: str
) -> tuple[str, list[Any], dict[str, Any]]:
    """Return the name, main argument and options of `relu` or `{conv: 32, kernel: 5}`."""
    options = {entry: None} if isinstance(entry, str) else dict(entry)
    name = next((key for key in options if key in known), None)
    if name is None:
        hint = suggest_name(str(next(iter(options), "")), known)
        raise UserError(f"Unknown {kind} {entry}.{hint} The choices are: {', '.join(known)}.")
    main = options.pop(name)
    if isinstance(main, Mapping):
        return name, [], {**main, **options}
    return name, [] if main is None else [main], options


def call_with_user_arguments(
    what: str, factory: Callable[..., T], /, *arguments: Any, **options: Any
) -> T:
    """Call `factory`, and raise a UserError that names `what` if it rejects the arguments."""
    try:
        return factory(*arguments, **options)
    except ValidationError as error:
        first = error.errors()[0]
        key = "".join(f"{part}=" for part in first["loc"][:1] if isinstance(part, str))
        raise UserError(f"Bad {what}: {key}{first['input']!r}: {first['msg']}.") from error
    except (TypeError, ValueError) as error:
        raise UserError(f"Bad {what}: {error}") from error


def instantiate_target(
    config: Mapping[str, Any], what: str, /, *arguments: Any, **offered: Any
) -> Any:
    """Call the factory of `create_factory` with `arguments`."""
    return call_with_user_arguments(what, create_factory(config, what, **offered), *arguments)


def create_factory(config: Mapping[str, Any], what: str, /, **offered: Any) -> "partial[Any]":
    """Bind the arguments in `config` to its `_target_`.

    Args:
        config: A `_target_` and its keyword arguments.
        what: The config key, for error messages.
        offered: Further arguments, each bound only if the target names it and `config` does not.
    """
    import hydra.utils

    import_target(config.get("_target_"), what)
    node = {**map_strings(dict(config), escape_interpolation), "_partial_": True}
    try:
        with import_from_working_directory():
            factory = hydra.utils.instantiate(node, _convert_="all")
    except hydra.errors.InstantiationException as error:
        raise UserError(f"Bad {what}: {error.__cause__ or error}") from error
    return bind_accepted(factory, **offered)


def bind_accepted(factory: Callable[..., T], /, **offered: Any) -> "partial[T]":
    """Bind those of the arguments `offered` that `factory` names and has not bound already."""
    factory = factory if isinstance(factory, partial) else partial(factory)
    accepted = inspect.signature(factory.func).parameters.keys() - factory.keywords.keys()
    extra = {key: value for key, value in offered.items() if key in accepted}
    return partial(factory.func, *factory.args, **factory.keywords, **extra)


def import_target(target: object, what: str) -> Callable[..., Any]:
    """Return the object with the dotted name `target`. `what` is its config key."""
    try:
        with import_from_working_directory():
            found: Callable[..., Any] = pkgutil.resolve_name(str(target))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import the {what} `_target_: {target}` ({error}). "
            "Name it as module.Class, with the module installed or in the working directory."
        ) from error
    return found


@contextmanager
def import_from_working_directory() -> Iterator[None]:
    """A console script, unlike `python -m`, does not have the working directory on `sys.path`."""
    sys.path.append(directory := str(Path.cwd()))
    try:
        yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(directory)]
