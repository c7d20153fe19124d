"""The progress bar and the leaderboard in a terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from ..evaluation.results import merge_checks
from ..formatting import escape_control_characters
from ..models.base.report import Check
from .markdown import format_main_columns

# Line width when output is redirected. A judgement: wide enough that a leaderboard does not wrap.
_REDIRECTED_WIDTH = 200


def _create_console(stderr: bool = False, quiet: bool = False) -> Console:
    console = Console(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    return console


@contextmanager
def show_progress(step_count: int, is_enabled: bool) -> Iterator[Callable[[str, int], None]]:
    """Show a progress bar on stderr, and yield `update_progress(description, completed_count)`."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    console = _create_console(stderr=True, quiet=not is_enabled)
    progress = Progress(*columns, console=console, disable=not is_enabled, redirect_stdout=False)
    with progress:
        task_id = progress.add_task("", total=step_count)

        def update_progress(description: str, completed_count: int) -> None:
            description = escape_control_characters(description)
            progress.update(task_id, description=description, completed=completed_count)

        yield update_progress


def print_leaderboard(
    leaderboard: pd.DataFrame, verdict: str, checks: Sequence[Check] = (), notes: Sequence[str] = ()
) -> None:
    """Print the leaderboard's main columns, then `verdict`, failed models, `checks` and `notes`."""
    console = _create_console()
    formatted = format_main_columns(leaderboard)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("model", overflow="fold")
    for column_name in formatted.columns:
        table.add_column(column_name.replace("_", " "), justify="right", overflow="fold")
    for model_name, *values in formatted.itertuples():
        table.add_row(escape_control_characters(model_name), *values)
    console.print(table)
    console.print(escape_control_characters(verdict), style="bold", soft_wrap=True)
    failures = [f"{name} failed: {error}" for name, error in leaderboard["error"].items() if error]
    for items, style in ((failures, "red"), (merge_checks(checks), "yellow"), (notes, "dim")):
        for item in items:
            console.print(escape_control_characters(f"- {item}"), style=style, soft_wrap=True)
