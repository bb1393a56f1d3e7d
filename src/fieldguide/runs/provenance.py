"""The inputs of a job that its config only names: the user's code and local weights."""

import ast
import hashlib
import json
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from fieldguide.checksums import compute_checksum
from fieldguide.runs.directory import RunDirectory, report_damage

# Upgrading one of these must not retrain finished jobs. run.json records their versions.
_LIBRARIES = {
    *("fieldguide", "hydra", "lightning", "pytorch_lightning", "optuna", "timm"),
    *("torch", "torchmetrics", "torchvision", *sys.stdlib_module_names),
} - {"__main__"}
_INSTALL_DIRECTORIES = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})

_imported_sources: dict[str, tuple[ModuleSpec, bytes]] = {}
"""By module name. Python keeps running an imported module after its file is edited."""


def compute_input_digests(config: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest under `code` and one under `weights`, each only if `config` has such input.

    Nothing is imported. A missing file gives no digest: building the model reports it.
    """
    inputs = {
        "code": _hash_code(config),
        "weights": [_hash_file(path, _get_file_version(path)) for path in _find_weights(config)],
    }
    return {
        name: hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:16]
        for name, digests in inputs.items()
        if digests
    }


def may_have_edited_code(run: RunDirectory) -> bool:
    """Return whether `run` uses code of the user's that is not known to be as it was trained."""
    with report_damage(run):
        metadata = run.read_metadata()
    digest = compute_input_digests(run.read_config()).get("code")
    # The digest of a format 1 run, if any, was recorded after its training.
    recorded = (metadata.input_digests or {}).get("code") if metadata.initial_format > 1 else None
    return digest != recorded


def find_git_commit() -> str | None:
    """Return the working directory's commit, with `-dirty` if tracked files differ from it."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip()


def _find_weights(config: Mapping[str, Any]) -> list[Path]:
    model = config.get("model")
    if not isinstance(model, dict):
        return []
    paths = [Path(str(file)).expanduser()] if (file := model.get("weights_file")) else []
    if isinstance(loss := config.get("loss"), dict) and loss.get("teacher"):
        paths.append(RunDirectory(Path(str(loss["teacher"])).expanduser()).model_file)
    source, _, directory = str(model.get("backbone")).partition(":")
    if source == "local-dir":
        suffixes = (".json", ".safetensors", ".bin", ".pth")
        paths += sorted(p for p in Path(directory).expanduser().glob("*") if p.suffix in suffixes)
    return [path.resolve() for path in paths if path.is_file()]


def _get_file_version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=64)
def _hash_file(path: Path, _version: tuple[int, ...]) -> str:
    return compute_checksum(path)


def _hash_code(config: Mapping[str, Any]) -> dict[str, str]:
    """Hash each `_target_`'s module and, transitively, the user's modules that it imports."""
    pending = list(_find_targets(config))
    # An installed package is the user's only if the config names it.
    named_packages = {target.partition(".")[0] for target in pending}
    digests: dict[str, str] = {}
    while pending:
        name = pending.pop()
        for spec in _find_module_specs(name):
            is_installed = str(spec.origin).startswith(_INSTALL_DIRECTORIES)
            if is_installed and name.partition(".")[0] not in named_packages:
                break
            if spec.name not in digests and (source := _read_source(spec, name)):
                digests[spec.name], imports = _parse_source(source, spec.parent or "")
                pending += imports
    return dict(sorted(digests.items()))


def _find_targets(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(target := node.get("_target_"), str):
            yield target.replace(":", ".")
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _find_targets(child)


def _find_module_specs(dotted_name: str) -> Iterator[ModuleSpec]:
    """Yield the packages and the module along `dotted_name`, which may end in an attribute."""
    name, *children = dotted_name.split(".")
    if name in _LIBRARIES or not name.isidentifier():
        return
    spec: ModuleSpec | None
    if name == "__main__":
        spec = ModuleSpec(name, None, origin=getattr(sys.modules[name], "__file__", None))
    elif name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    else:
        spec = find_spec(name) or PathFinder.find_spec(name, [str(Path.cwd())])
    while spec is not None:
        yield spec
        if not children or spec.submodule_search_locations is None:
            return
        name = f"{name}.{children.pop(0)}"
        spec = _find_submodule_spec(name, list(spec.submodule_search_locations))


def _find_submodule_spec(name: str, directories: list[str]) -> ModuleSpec | None:
    # With its full name, a namespace package would look for its parent in sys.modules.
    found = PathFinder.find_spec(name.rpartition(".")[2], directories)
    if found is None:
        return None
    spec = ModuleSpec(name, None, origin=found.origin)
    if found.submodule_search_locations is not None:
        spec.submodule_search_locations = [
            str(Path(directory, found.name)) for directory in directories
        ]
    return spec


def _read_source(spec: ModuleSpec, target: str) -> bytes:
    """Return the source that this process runs, or would run, for the module `spec`."""
    path = Path(spec.origin or "")
    if not (path.suffix == ".py" and path.is_file()):
        return _read_interactive_source(target) if spec.name == "__main__" else b""
    source = path.read_bytes()
    if imported := getattr(sys.modules.get(spec.name), "__spec__", None):
        # `importlib.reload` gives the module a new spec.
        if _imported_sources.get(spec.name, (None,))[0] is not imported:
            _imported_sources[spec.name] = imported, source
        return _imported_sources[spec.name][1]
    return source


def _read_interactive_source(target: str) -> bytes:
    """A notebook has no file, so the bytecode of the target's functions stands in for it."""
    definition = getattr(sys.modules["__main__"], target.split(".")[1], None)
    classes = [c for c in getattr(definition, "__mro__", ()) if c.__module__ == "__main__"]
    functions: list[Any] = [definition, *(member for c in classes for member in vars(c).values())]
    return repr(
        [
            (_describe_bytecode(function.__code__), function.__defaults__)
            for function in functions
            if hasattr(function, "__code__")
        ]
    ).encode()


def _describe_bytecode(code: Any) -> Any:
    if not hasattr(code, "co_code"):
        return code
    return code.co_code, code.co_names, [_describe_bytecode(value) for value in code.co_consts]


@lru_cache(maxsize=4096)
def _parse_source(source: bytes, package: str) -> tuple[str, list[str]]:
    """Return a digest that ignores comments and formatting, and the dotted names imported."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return hashlib.sha256(source).hexdigest(), []
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imports += [f"{module}.{alias.name}" for alias in node.names]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest(), imports
