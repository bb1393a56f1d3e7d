"""The entry point: parses the arguments, calls the Python API, and prints the result."""

import gc
import io
import sys
from argparse import Namespace
from collections.abc import Sequence

import fieldguide
from fieldguide.cli.options import parse_arguments
from fieldguide.cli.process import tune_process
from fieldguide.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return its exit status."""
    command, options = parse_arguments(sys.argv[1:] if argv is None else argv)
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot encode must not abort the output.
        sys.stdout.reconfigure(errors="backslashreplace", newline="")
    try:
        keywords = vars(options)
        arguments = [keywords.pop("run")] if "run" in keywords else []
        arguments += keywords.pop("arguments", [])
        if command in _HANDLERS:
            return _HANDLERS[command](arguments, options) or 0
        _print_result(getattr(fieldguide, command)(*arguments, **keywords))
        return 0
    except BrokenPipeError:
        return 1  # the reader, such as `head`, closed the pipe
    except (UserError, OSError) as error:
        print(f"fieldguide: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as error:
        print("\nStopped.", *getattr(error, "__notes__", []), file=sys.stderr)
        return 130
    finally:
        gc.unfreeze()


def _print_result(result: object) -> None:
    from fieldguide.terminal import console

    console.print(result)


def _run_train(arguments: list[str], options: Namespace) -> None:
    if (options.resolve or options.package) and not options.cfg:
        raise UserError("--resolve and --package need --cfg.")
    if options.help or options.cfg or options.info or options.shell_completion:
        from fieldguide.cli.hydra_flags import print_hydra_information

        print_hydra_information(arguments, options)
        return
    from fieldguide.analysis.run_summary import describe_run
    from fieldguide.runs.directory import RunDirectory

    keywords = {key: vars(options)[key] for key in ("multirun", "config_name", "config_dir")}
    result = fieldguide.train(*arguments, **keywords, prepare_process=tune_process)
    if isinstance(result, RunDirectory):
        if result.has_progress():  # not with trainer.fast_dev_run
            _print_result(describe_run(result))
        return
    _print_result(result)
    if failures := result.failures:
        causes = "".join(f"\n  {job.name}: {job.failure}" for job in failures)
        raise UserError(f"{len(failures)} of {len(result.results)} jobs failed:{causes}")


def _run_table(arguments: list[str], options: Namespace) -> None:
    style, out = vars(options).pop("format"), vars(options).pop("out")
    options.names = dict(options.names or ())
    table = fieldguide.table(*arguments, **vars(options))
    if out:
        _print_result(f"Saved {table.save(out, style)}")
    elif style:
        sys.stdout.write(table.render(style))
    else:
        _print_result(table)


def _run_predict(arguments: list[str], options: Namespace) -> int:
    from fieldguide.inference.prediction import stream_predictions
    from fieldguide.terminal import stderr_console

    summary = stream_predictions(*arguments, **vars(options))
    if summary.failed or summary.out:
        stderr_console.print(summary)
    return 1 if summary.failed else 0


def _run_explain(arguments: list[str], options: Namespace) -> None:
    from fieldguide.runs.directory import RunDirectory

    vars(options).setdefault("out", RunDirectory.open(arguments[0]).explanations_directory)
    _print_result(fieldguide.explain(*arguments, **vars(options)))


def _run_cache(arguments: list[str], options: Namespace) -> None:
    from fieldguide.cache_usage import clear_cache, measure_cache_usage
    from fieldguide.files import get_cache_root

    usage = clear_cache() if options.clear else measure_cache_usage()
    _print_result(f"{'Cleared' if options.clear else 'Cached'} in {get_cache_root()}:")
    for kind, size in usage.items():
        _print_result(f"  {kind:<9}{size / 1e6:>10,.1f} MB")


_HANDLERS = {
    "train": _run_train,
    "table": _run_table,
    "predict": _run_predict,
    "explain": _run_explain,
    "cache": _run_cache,
}
"""Any other command passes its options to the function of its name."""
