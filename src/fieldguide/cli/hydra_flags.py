"""Hydra's flags that print information in place of training. None of them reads the data."""

import os
import re
import textwrap
from argparse import Namespace

from hydra.core.override_parser.overrides_parser import OverridesParser

from fieldguide.config import compose
from fieldguide.config.arguments import convert_to_overrides
from fieldguide.config.hydra_adapter import Hydra
from fieldguide.errors import UserError


def print_hydra_information(arguments: list[str], options: Namespace) -> None:
    """Print what `--help`, `--shell-completion`, `--cfg` or `--info` requests for `arguments`."""
    loader = compose.create_loader(options.config_name, options.config_dir)
    hydra, name = Hydra("fieldguide", loader), loader.config_name
    if options.help:
        print("\nconfig groups, selected as GROUP=OPTION:")
        for line in hydra.format_config_groups(_is_listed_group).splitlines():
            print(textwrap.fill(line, 80, initial_indent="  ", subsequent_indent="      "))
    elif options.shell_completion:
        _complete_line(hydra, name, options)
    else:
        with compose.translate_config_errors(loader):
            lines = convert_to_overrides(arguments, options.multirun)
            parsed = OverridesParser.create(loader).parse_overrides(lines)
            overrides = list(map(compose.get_first_value, parsed))
            if options.cfg:
                hydra.show_cfg(name, overrides, options.cfg, options.package, options.resolve)
            else:
                compose.compose_config(
                    loader, overrides
                )  # show_info would exit with Hydra's own message
                hydra.show_info(options.info, name, overrides)


def _is_listed_group(group: str) -> bool:
    return group.partition("/")[0] != "hydra" or group in ("hydra/launcher", "hydra/sweeper")


def _complete_line(hydra: Hydra, config_name: str, options: Namespace) -> None:
    if not re.fullmatch(r"(install|uninstall|query)=(bash|zsh|fish)", options.shell_completion):
        raise UserError("--shell-completion takes install=SHELL, for bash, zsh or fish.")
    if options.shell_completion.startswith("query"):
        # Hydra's parser knows neither commands nor DATA, so it gets only the overrides.
        program, *words, current = re.split(r"\s+", os.environ.get("COMP_LINE", "").lstrip() or " ")
        if not words:
            print(*(name for name in options.commands if name.startswith(current)), sep="\n")
        if words[:1] not in (["train"], ["inspect"]) or not re.match(r"[+~]?\w|$", current):
            return  # the shell completes file names
        selections = [word for word in words if re.fullmatch(r"\+?[\w/]+=[\w/]+", word)]
        line = [program, *convert_to_overrides(selections, multirun=False), current]
        os.environ["COMP_LINE"] = " ".join(line)
    hydra.shell_completion(config_name, [options.shell_completion])
