"""Composes a config from the user's files and the bundled ones, with short error messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, errors

from fieldguide.config import hydra_adapter
from fieldguide.config.arguments import Argument
from fieldguide.config.hydra_adapter import UserConfigLoader
from fieldguide.config.user_config import BUNDLED
from fieldguide.errors import UserError, suggest_name
from fieldguide.interpolation import escape_interpolation

_DINOV2_INPUT_SIZE = 168
_DEFAULT_INPUT_SIZE = 224


def create_loader(name: str = "config", config_dir: Argument | None = None) -> UserConfigLoader:
    """Return a loader that searches `config_dir`, ./conf and ./experiments, then the bundled files.

    Args:
        name: The primary config. A user's needs only the keys that it changes.
        config_dir: A directory with the layout of conf/.
    """
    version.setbase("1.3")
    setup_globals()
    JobRuntime().set("name", "fieldguide")
    Plugins.instance().register(hydra_adapter.PrimaryConfigSource)
    Plugins.instance().register(hydra_adapter.ExperimentsSource)
    OmegaConf.register_new_resolver("input_size", _get_input_size, replace=True)
    search_path = hydra_adapter.create_config_search_path(None)
    search_path.prepend("fieldguide", f"file://{BUNDLED / 'conf'}")
    search_path.prepend("fieldguide", f"experiments://{BUNDLED / 'experiments'}")
    if Path("experiments").is_dir():
        search_path.prepend("user", f"experiments://{Path.cwd() / 'experiments'}")
    name, primary_file = name.removesuffix(".yaml"), None
    for provider, directory in _find_user_directories(config_dir).items():
        search_path.prepend(provider, f"file://{directory}")
        if (file := directory / f"{name}.yaml").is_file():
            primary_file = file
    if primary_file:
        search_path.prepend("user", f"primary://{primary_file}")
    elif name != "config":
        raise UserError(f"There is no {name}.yaml in ./conf or in --config-dir.")
    loader = UserConfigLoader(search_path)
    loader.config_name = primary_file.stem if primary_file else name
    return loader


def _find_user_directories(config_dir: Argument | None) -> dict[str, Path]:
    """Return the config directory of each provider, from lowest to highest precedence."""
    excluded, host = [BUNDLED / "conf"], GlobalHydra.instance()
    if host.is_initialized():
        # Inside a user's own Hydra program, ./conf may be that program's config.
        sources = host.config_loader().get_sources()
        excluded += [Path(source.path) for source in sources if source.provider == "main"]
    local = Path("conf").resolve()
    directories = {"user": local} if local.is_dir() and local not in excluded else {}
    if config_dir is not None:
        directories["--config-dir"] = Path(config_dir).expanduser().resolve()
        if not directories["--config-dir"].is_dir():
            raise UserError(f"--config-dir {config_dir} is not a directory.")
    return directories


def compose_config(loader: UserConfigLoader, overrides: list[str]) -> DictConfig:
    """Return the config with its `hydra` section, which `${hydra:...}` then refers to.

    Args:
        loader: From `create_loader`.
        overrides: Hydra overrides. Of a sweep, the first job is composed.
    """
    with translate_config_errors(loader):
        parsed = OverridesParser.create(loader).parse_overrides(overrides)
        for override in parsed:
            if override.is_hydra_override() and override.is_sweep_override():
                raise UserError(f"{override.key_or_group} takes one value.")
        first_job = list(map(get_first_value, parsed))
        config = loader.load_configuration(loader.config_name, first_job, RunMode.RUN)
    config.hydra.overrides.task = [o.input_line for o in parsed if not o.is_hydra_override()]
    set_hydra_runtime(config, Path.cwd())
    return config


def set_hydra_runtime(config: DictConfig, output_directory: Path, job_index: int = 0) -> None:
    """Make `${hydra:...}` refer to `config`, with the values that Hydra sets when a job starts.

    Args:
        config: A composed config, which is modified.
        output_directory: For `hydra.runtime.output_dir`.
        job_index: For `hydra.job.num` and `hydra.job.id`.
    """
    config.hydra.runtime.output_dir = escape_interpolation(str(output_directory))
    config.hydra.job.num = config.hydra.job.id = job_index
    HydraConfig.instance().set_config(config)
    OmegaConf.set_readonly(config.hydra, False)


def get_task_overrides(hydra: DictConfig) -> list[str]:
    """Return the job's overrides from the section `hydra`, with `${...}` unresolved."""
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))


def get_first_value(override: Override) -> str:
    """Return `override` as text, with only its first value if it is a sweep."""
    if not override.is_sweep_override():
        return str(override.input_line)
    sweep = override.value()
    values = [sweep.start] if isinstance(sweep, IntervalSweep) else override.sweep_string_iterator()
    for value in values:
        return f"{override.get_key_element()}={value}"
    raise UserError(f"{override.input_line} has no values to sweep over.")


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Return `config` as plain, resolved values, without the `hydra` section."""
    values = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    return cast(dict[str, Any], OmegaConf.to_container(values, resolve=True, throw_on_missing=True))


@contextmanager
def translate_config_errors(loader: UserConfigLoader) -> Iterator[None]:
    """Raise the errors of Hydra, OmegaConf and YAML as UserError. `loader` supplies known keys."""
    try:
        yield
    except MissingConfigException as error:
        raise UserError(_describe_missing_option(error)) from error
    except OverrideParseException as error:
        raise UserError(
            f"Cannot parse the override {error.override}. If the value is text, quote it: "
            "\"key='a value'\"."
        ) from error
    except errors.MissingMandatoryValue as error:
        raise UserError(f"Set {error.full_key}: it has no default.") from error
    except UnicodeDecodeError as error:
        raise UserError("A config file is not UTF-8 text. Save it again as UTF-8.") from error
    except yaml.YAMLError as error:
        cause = " ".join(str(error).split())
        raise UserError(f"A config file is not valid YAML: {cause}") from error
    except (HydraException, errors.OmegaConfBaseException) as error:
        if isinstance(error.__cause__, errors.ConfigAttributeError | errors.ConfigKeyError):
            raise UserError(_describe_unknown_key(str(error.__cause__.full_key), loader)) from error
        lines = f"{error}\n{error.__cause__ or ''}".strip().splitlines()
        raise UserError(" ".join(line.strip() for line in lines[:2])) from error


def _describe_missing_option(error: MissingConfigException) -> str:
    group, _, name = str(error.missing_cfg_file).partition("/")
    if group == "hydra":
        return (
            f"Hydra has no {name}. Launchers come with the extras joblib, ray and slurm: "
            'run pip install ".[joblib]" in the clone.'
        )
    options = error.options or []
    choices = f" The options are: {', '.join(options)}." if options else ""
    hint = " For your own images, write data.path=DIRECTORY." if group == "data" else ""
    return f"There is no {group}={name}.{suggest_name(name, options)}{choices}{hint}"


def _describe_unknown_key(key: str, loader: UserConfigLoader) -> str:
    defaults = loader.load_configuration(loader.config_name, [], RunMode.RUN)
    known = list(_iterate_dotted_keys(OmegaConf.to_container(defaults)))
    if key in known:
        return f"The selected {key.partition('.')[0]}= option has no key '{key}'. Omit it."
    # `epochs` should find trainer.max_epochs, and `lr` optimizer.lr.
    pattern = rf"(?!hydra\.).*[._]{re.escape(key.split('.')[-1])}"
    matches = [name for name in known if re.fullmatch(pattern, name)]
    hint = f" Did you mean '{matches[0]}'?" if matches else suggest_name(key, known)
    return f"There is no config key '{key}'.{hint} To add a new key, start the override with +."


def _iterate_dotted_keys(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items() if isinstance(node, dict) else ():
        yield f"{prefix}{key}"
        yield from _iterate_dotted_keys(value, f"{prefix}{key}.")


def _get_input_size(backbone: str) -> int:
    """Return the pretraining size. DINOv2 loses little accuracy far below its 518 pixels."""
    if "dinov2" in str(backbone):
        return _DINOV2_INPUT_SIZE
    import timm

    try:
        config = timm.get_pretrained_cfg(str(backbone).rpartition("/")[2])
    except RuntimeError:
        config = None  # building the model reports the unknown name, and fails only that job
    return _DEFAULT_INPUT_SIZE if config is None else int(config.input_size[-1])
