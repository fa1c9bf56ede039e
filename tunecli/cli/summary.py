"""The summary with which `tune` and `resume` close."""

from tunecli.cli.output import note, print_json, stderr_console, stdout_console
from tunecli.records.summary import TuningSummary
from tunecli.reports.causes import causes
from tunecli.reports.failures import failure_view
from tunecli.reports.phrases import rejections_text, trials_text
from tunecli.reports.terminal import summary_view
from tunecli.reports.units import counted


def show_summary(summary: TuningSummary, as_json: bool) -> None:
    if as_json:
        print_json(summary.to_json())
        if summary.counts.failed:
            note(f"Trials: {trials_text(summary)}")
    else:
        stdout_console().print(summary_view(summary, configs=False))
    _explain_failed_tasks(summary)


def _explain_failed_tasks(summary: TuningSummary) -> None:
    failed = {task.name: task for task in summary.tasks if task.all_failed}
    if not failed:
        return
    note(f"No config worked for {counted(len(failed), 'task')}:", style="bold red")
    for name, task in failed.items():
        reasons = [f"{counted(task.failed, 'trial')} failed", rejections_text(task)]
        note(f"  {name}: {'; '.join(filter(None, reasons))}")
    for cause in causes(summary):
        if cause.tasks.keys() & failed:
            stderr_console().print(failure_view(cause.example))
            break
