"""The terminal summary of a finished run."""

from fieldguide.formatting import format_sample_size
from fieldguide.metrics.intervals import compute_accuracy_interval
from fieldguide.runs.directory import RunDirectory, report_damage
from fieldguide.terminal import format_shell_path


def describe_run(run: RunDirectory) -> str:
    """Return the main metrics of the finished `run`, and the commands that can follow."""
    metrics = run.metrics()
    test, baseline, shell_path = metrics.test, metrics.baseline, format_shell_path(run.path)
    if test.accuracy is None:
        lines = ["No test images, so no test score."]
    else:
        interval, group_count = test.accuracy_interval, test.group_count
        if interval is None:  # format 1 stored neither
            with report_damage(run):
                predictions = run.read_predictions("test")
                ids = {row.path: row.group for row in run.read_split()}
                groups = [ids[record.path] for record in predictions]
            correct = [record.predicted == record.label for record in predictions]
            interval, group_count = compute_accuracy_interval(correct, groups), len(set(groups))
        low, high = interval
        lines = [
            f"Test accuracy  {test.accuracy:.1%} on {format_sample_size(test.n, group_count)} "
            f"(95% interval {low:.1%} to {high:.1%})",
            f"Baseline       {baseline.accuracy:.1%}, always answering '{baseline.label}'",
            f"Also           balanced accuracy {test.balanced_accuracy:.1%}, "
            f"macro F1 {test.macro_f1:.1%}",
        ]
    validation = f", validation {metrics.val.accuracy:.1%}" if metrics.val.n else ""
    return "\n".join(
        [
            *lines,
            f"Training       train {metrics.train.accuracy:.1%}{validation}; kept epoch "
            f"{metrics.kept_epoch} of {len(metrics.seconds.epochs)}; {metrics.seconds.total:.1f} s",
            "",
            f"Open {format_shell_path(run.report_file)}, or try:",
            f"  fieldguide predict {shell_path} IMAGE",
            f"  fieldguide explain {shell_path} IMAGE",
            f"  tensorboard --logdir {shell_path}",
        ]
    )
