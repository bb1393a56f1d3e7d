"""The commands and their options. Only the standard library is imported, so `--help` is fast."""

import argparse
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

_METHODS = ("lime", "gradcam")
_FLIP_HELP = "average over each image and its horizontal flip"
_DATA_HELP = "a directory, a label file or an archive"
_TRAIN_EXAMPLES = """\
examples:
  fieldguide train photos/ data.size=224 trainer.max_epochs=20 optimizer.lr=0.001
  fieldguide train -m photos/ model=cnn,pretrained seed=0,1,2 out=runs/compare
"""
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def parse_arguments(argv: Sequence[str]) -> tuple[str, Namespace]:
    """Return the command in `argv` and its options. Without a command, print help and exit."""
    top = ArgumentParser(
        prog="fieldguide",
        description="From a directory of images to a classifier, an explanation and a table.",
    )
    top.add_argument("--version", action="store_true", help="show the version and exit")
    commands = top.add_subparsers(title="commands", metavar="COMMAND")

    def add_command(name: str, purpose: str, **options: Any) -> ArgumentParser:
        description = f"{purpose[0].upper()}{purpose[1:]}."
        return commands.add_parser(name, help=purpose, description=description, **options)

    def add_run_command(name: str, purpose: str, has_device: bool = True) -> ArgumentParser:
        # The Python functions define the defaults.
        parser = add_command(name, purpose, argument_default=argparse.SUPPRESS)
        parser.add_argument("run", metavar="RUN", help="the directory of a finished run")
        parser.add_argument("--trust", action="store_true", help="allow a model of your own code")
        if has_device:
            parser.add_argument("--device", choices=("auto", "cpu", "cuda"))
        return parser

    train = add_command("train", "train a classifier, or with -m a sweep of them", add_help=False)
    inspect = add_command("inspect", "audit the data and preview the augmentation")
    for parser in (train, inspect):
        _add_config_options(parser)
    _add_train_options(train)
    _add_table_options(add_command("table", "compare runs in a table with intervals and tests"))
    _add_report_options(add_run_command("report", "rebuild a run's report and figures", False))
    _add_evaluate_options(add_run_command("evaluate", "evaluate a run on another labeled set"))
    _add_predict_options(add_run_command("predict", "classify files, directories and archives"))
    _add_explain_options(add_run_command("explain", "show which image regions decide the class"))
    export = add_run_command("export", "save a run's model as ONNX, and verify it", False)
    export.add_argument("--out", metavar="FILE.onnx", help="default: RUN/model.onnx")
    cache = add_command("cache", "show the size of the caches")
    cache.add_argument("--clear", action="store_true", help="remove what can be computed again")

    train.set_defaults(commands=list(commands.choices))
    if argv and argv[0] in ("-sc", "--shell-completion"):
        argv = ["train", *argv]  # Hydra's completion scripts call the program without a command
    if argv and argv[0] in commands.choices:
        # Options may be between positional arguments, as in `train DATA -m seed=0,1`.
        options = commands.choices[argv[0]].parse_intermixed_args(argv[1:])
        if argv[0] == "train" and options.help:
            train.print_help()  # the command then lists the config groups
        return argv[0], options
    if top.parse_args(argv).version:
        from importlib.metadata import version

        print(f"fieldguide {version('fieldguide')}")
    else:
        top.print_help()
    raise SystemExit(0)


def _add_config_options(parser: ArgumentParser) -> None:
    arguments_help = f"{_DATA_HELP}, and Hydra overrides"
    parser.add_argument("arguments", nargs="*", metavar="DATA | KEY=VALUE", help=arguments_help)
    parser.add_argument("-cn", "--config-name", default="config", help="the primary config")
    parser.add_argument("-cd", "--config-dir", help="searched before ./conf")


def _add_train_options(train: ArgumentParser) -> None:
    train.epilog, train.formatter_class = _TRAIN_EXAMPLES, argparse.RawDescriptionHelpFormatter
    train.add_argument("-m", "--multirun", action="store_true", help="sweep over KEY=A,B,C")
    mode = train.add_mutually_exclusive_group()
    mode.add_argument("-h", "--help", action="store_true", help="show this and the config groups")
    mode.add_argument("-c", "--cfg", choices=("job", "hydra", "all"), help="print the config")
    mode.add_argument(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=_INFO_TOPICS,
        metavar="TOPIC",
        help="%(choices)s",
    )
    mode.add_argument("-sc", "--shell-completion", metavar="install=SHELL", help="tab completion")
    train.add_argument("-p", "--package", metavar="KEY", help="with --cfg: only this section")
    train.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations")


def _add_table_options(table: ArgumentParser) -> None:
    table.add_argument("arguments", nargs="+", metavar="DIR", help="runs, or their parents")
    table.add_argument("--format", choices=("md", "latex", "csv"))
    table.add_argument("--out", metavar="FILE", help="save as .md, .tex or .csv")
    table.add_argument(
        "--metrics",
        type=lambda text: text.split(","),
        default=["accuracy"],
        metavar="A,B",
        help="such as accuracy,macro_f1,val.loss",
    )
    table.add_argument("--columns", metavar="KEY", help="a column for each value, such as data")
    table.add_argument("--baseline", metavar="ROW", help="test against a row, such as model=cnn")
    table.add_argument(
        "--name",
        dest="names",
        action="append",
        type=_parse_row_name,
        metavar="ROW:NAME",
        help="name a row, such as 'model=cnn:Small CNN'; may be repeated",
    )
    table.add_argument("--per-class", action="store_true", help="a row for each class")
    table.add_argument("--per-run", action="store_true", help="a row for each run")


def _add_report_options(report: ArgumentParser) -> None:
    report.add_argument("--explain", type=int, metavar="N", help="explain N images in the report")
    report.add_argument("--method", choices=_METHODS)


def _add_evaluate_options(evaluate: ArgumentParser) -> None:
    evaluate.add_argument("data", metavar="DATA", help=_DATA_HELP)
    evaluate.add_argument("--out", metavar="DIR", help="save the metrics and the predictions")
    evaluate.add_argument("--flip", action="store_true", help=_FLIP_HELP)
    evaluate.add_argument("--file-column", metavar="NAME", help="the label file's path column")
    evaluate.add_argument("--label-column", metavar="NAME", help="its label column")
    evaluate.add_argument("--group-by", metavar="RULE", help="as data.group_by; default: auto")


def _add_predict_options(predict: ArgumentParser) -> None:
    predict.add_argument(
        "arguments", nargs="+", metavar="PATH", help="files, directories or archives"
    )
    predict.add_argument("--out", metavar="FILE.csv", help="save every class's probability")
    predict.add_argument("--flip", action="store_true", help=_FLIP_HELP)


def _add_explain_options(explain: ArgumentParser) -> None:
    explain.add_argument("arguments", nargs="+", metavar="IMAGE", help="files or directories")
    explain.add_argument("--method", choices=_METHODS)
    explain.add_argument("--out", metavar="DIR", help="default: RUN/explanations")
    explain.add_argument("--top", type=int, metavar="K", help="explain the top K classes")
    explain.add_argument("--label", metavar="CLASS", help="explain this class instead")
    lime = explain.add_argument_group("LIME")
    lime.add_argument("--superpixels", type=int, metavar="N", help="the approximate count")
    lime.add_argument("--compactness", type=float, metavar="C", help="higher is squarer")
    lime.add_argument("--samples", type=int, metavar="N", help="the number of masked images")
    lime.add_argument("--features", type=int, metavar="N", help="superpixels to highlight")
    lime.add_argument("--hide", choices=("grey", "black", "white", "mean"))
    lime.add_argument("--seed", type=int)


def _parse_row_name(text: str) -> tuple[str, str]:
    row, colon, name = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError("expected ROW:NAME, such as 'model=cnn:Small CNN'")
    return row, name
