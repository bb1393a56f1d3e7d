"""The only module that uses Hydra's private API: its config loader, sources and global state."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, JobStatus, run_job
from hydra.plugins.config_source import ConfigResult
from hydra.types import HydraContext, RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer

from fieldguide.config.user_config import USER_CONFIG, split_user_config

__all__ = ["BasicSweeper", "Callbacks", "Hydra", "create_config_search_path"]
"""Private parts of Hydra that other modules use unchanged."""

_IDENTIFYING_KEYS = {"augment": ("steps",), "data": ("name", "path")}
"""For the groups without a `_target_`: keys that would undo the selection of an option."""


@contextmanager
def isolate_hydra_state() -> Iterator[None]:
    """Hide the singletons and resolvers of a host program that uses Hydra, and restore them."""
    store = copy.copy(ConfigStore.instance())
    instances, resolvers = Singleton._instances, BaseContainer._resolvers
    # Hydra would validate fieldguide's config.yaml against the host's schema of that name.
    store.repo = {name: node for name, node in store.repo.items() if name != "config.yaml"}
    hidden = (HydraConfig, JobRuntime, VersionBase)
    local: dict[type, Any] = {**instances, ConfigStore: store}
    Singleton._instances = {k: v for k, v in local.items() if k not in hidden}
    BaseContainer._resolvers = dict(resolvers)
    try:
        yield
    finally:
        # Keep the plugins, whose discovery is slow, if this call was the first to need them.
        created = {k: v for k, v in Singleton._instances.items() if k not in hidden}
        Singleton._instances, BaseContainer._resolvers = created | instances, resolvers


def run_hydra_job(context: HydraContext, config: DictConfig, function: Callable[..., Any]) -> None:
    """Call `function` as Hydra calls the task function of a single run, and raise its error.

    Args:
        context: The config loader, and the callbacks to notify.
        config: The composed config, whose `hydra.run.dir` is created.
        function: Takes the config without its `hydra` section.
    """
    name = config.hydra.job.config_name
    context.callbacks.on_run_start(config=config, config_name=name)
    result = run_job(function, config, "hydra.run.dir", None, context)
    context.callbacks.on_run_end(config=config, config_name=name, job_return=result)
    if result.status is JobStatus.FAILED:
        raise result._return_value  # the public property also prints the overrides


class PrimaryConfigSource(FileConfigSource):
    """Serves a user's primary config, one file that needs only the keys that it changes."""

    @staticmethod
    def scheme() -> str:
        return "primary"

    def load_config(self, config_path: str) -> ConfigResult:
        primary, user = split_user_config(Path(self.path))
        config = OmegaConf.create(user if config_path == USER_CONFIG else primary)
        return ConfigResult(self.provider, self.full_path(), config, {"package": None})

    def available(self) -> bool:
        return True

    def is_config(self, config_path: str) -> bool:
        return config_path in (Path(self.path).stem, USER_CONFIG)


class ExperimentsSource(FileConfigSource):
    """Serves a directory named `experiments` as the config group `experiment`."""

    @staticmethod
    def scheme() -> str:
        return "experiments"

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path.partition("/")[2])
        result.header["package"] = result.header["package"] or "_global_"
        return result

    def is_group(self, config_path: str) -> bool:
        group, _, name = config_path.partition("/")
        return group in ("", "experiment") and super().is_group(name)

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.partition("/")
        return group == "experiment" and super().is_config(name)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if not config_path:
            return [] if results_filter is ObjectType.CONFIG else ["experiment"]
        directory = Path(self.path, config_path.partition("/")[2])
        files = [] if results_filter is ObjectType.GROUP else directory.rglob("*.yaml")
        return sorted(file.relative_to(directory).with_suffix("").as_posix() for file in files)


class UserConfigLoader(ConfigLoaderImpl):
    """Omits the user's values that contradict an option selected on the command line.

    Without this, `model=cnn` would get the file's `model.backbone` as an argument, and
    `augment=none` the file's `augment.steps`. An experiment's selections are treated alike.
    """

    config_name = "config"
    """The primary config."""
    _selected_groups: dict[str, str | None]
    """For each group that is selected explicitly, the option that applies otherwise."""
    _choices: dict[str, str | None]

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """Compose `config_name` with `overrides`. The arguments are those of Hydra's method."""
        self._selected_groups, self._choices = {}, {}
        if self.repository.config_exists(USER_CONFIG):
            actual = self.compute_defaults_list(config_name, overrides, run_mode).overrides
            without_overrides = self.compute_defaults_list(config_name, [], run_mode).overrides
            origins = actual.override_metadata
            has_experiment = "experiment" in origins and origins["experiment"].external_override
            self._choices = actual.known_choices
            self._selected_groups = {
                group: without_overrides.known_choices.get(group)
                for group, origin in origins.items()
                if origin.external_override
                or (has_experiment and str(origin.containing_config_path).startswith("experiment/"))
            }
        return super().load_configuration(
            config_name, overrides, run_mode, from_shell, validate_sweep_overrides
        )

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        paths = [default.config_path for default in defaults]
        if USER_CONFIG not in paths:
            return super()._compose_config_from_defaults_list(defaults, repo)
        index = paths.index(USER_CONFIG)
        if self._selected_groups:
            # Merging modifies the configs that `repo` caches.
            base = super()._compose_config_from_defaults_list(defaults[:index], copy.deepcopy(repo))
            user = repo.load_config(USER_CONFIG)
            assert user is not None
            self._remove_conflicts(user.config, OmegaConf.to_container(base), repo)
        if "experiment" not in self._selected_groups:
            # The file wins over an experiment that it selects itself.
            preceding = [
                d for d in defaults[index:] if str(d.config_path).startswith("experiment/")
            ]
            remaining = [d for d in defaults[index:] if d not in preceding]
            defaults = [*defaults[:index], *preceding, *remaining]
        return super()._compose_config_from_defaults_list(defaults, repo)

    def _remove_conflicts(self, user: Any, base: Any, repo: IConfigRepository) -> None:
        for group, default_option in self._selected_groups.items():
            if group not in user or not isinstance(selected := base.get(group), dict):
                continue
            section = user[group]
            target = section.get("_target_")
            if target and selected.get("_target_", target) not in (target, "???"):
                del user[group]  # all of it is arguments for another class
                continue
            conflicts: set[str] = set()
            if (keys := _IDENTIFYING_KEYS.get(group)) and selected.get(keys[0]) is not None:
                conflicts.update(keys)
            if self._choices.get(group) != default_option:
                options = {o: _list_keys(repo, group, o) for o in repo.get_group_options(group)}
                conflicts |= set().union(*options.values()) - set(selected)
                # Options of one class differ in their layers, as `cnn` and `mlp` do.
                conflicts |= options.get(str(default_option), set()) & {"layers"}
            for key in conflicts.intersection(section):
                del section[key]


def _list_keys(repo: IConfigRepository, group: str, option: str) -> set[str]:
    loaded = repo.load_config(f"{group}/{option}")
    assert loaded is not None
    content: Any = OmegaConf.to_container(loaded.config)
    return set(content.get(group, ()) if loaded.header["package"] == "_global_" else content)
