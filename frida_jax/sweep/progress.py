"""Shows progress on standard error."""

import datetime
import time
from typing import Self

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_LOG_INTERVAL_SECONDS = 30
_SPEED_WINDOW_SECONDS = 3_600  # Long enough to span several rounds of a large model.


class ProgressDisplay:
    """A context manager that shows a progress bar on a terminal or in a notebook, and periodic lines in a log file.

    Args:
        enabled: If False, nothing is printed.
    """

    def __init__(self, enabled: bool) -> None:
        self._console = Console(stderr=True, quiet=not enabled, highlight=False)
        self._is_interactive = enabled and (self._console.is_terminal or self._console.is_jupyter)
        self._progress = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            disable=not self._is_interactive,
            refresh_per_second=2,
            speed_estimate_period=_SPEED_WINDOW_SECONDS,
        )
        self._task_id = self._progress.add_task("Planning", total=None)
        self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        if self._is_interactive:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_interactive:
            self._progress.stop()

    def print_note(self, line: str) -> None:
        """Print a line above the progress bar.

        Args:
            line: Plain text. Rich's markup is not interpreted.
        """
        self._console.print(line, markup=False, soft_wrap=True)

    def show_compilation(self, group_number: int, group_count: int) -> None:
        """Show that a group's program has started to compile.

        Args:
            group_number: The group's position, from 1.
            group_count: The number of groups.
        """
        self._progress.update(self._task_id, description="Compiling", completed=group_number - 1, total=group_count)
        self._log_line(f"Compiling program {group_number} of {group_count}")

    def show_timing(self, workload_name: str) -> None:
        """Show that a benchmark has started to time a workload.

        Args:
            workload_name: The name to display.
        """
        self._progress.update(self._task_id, description=escape(f"Timing {workload_name}"))
        self._log_line(f"Timing {workload_name}")

    def start_rounds(self, round_count: int) -> None:
        """Reset the bar to count rounds.

        Args:
            round_count: The number of rounds to compute, summed over the runs.
        """
        self._progress.reset(self._task_id, description="Rounds", total=round_count)
        self._progress.advance(self._task_id, 0)  # The first sample for the speed estimate.
        self._log_line(f"Rounds to run: {round_count:,}")

    def advance(self, round_count: int) -> None:
        """Add finished rounds to the bar.

        Args:
            round_count: The number of rounds since the last call, summed over the runs.
        """
        self._progress.advance(self._task_id, round_count)
        task = self._progress.tasks[0]
        if task.finished or time.monotonic() - self._last_log_time >= _LOG_INTERVAL_SECONDS:
            remaining_time = datetime.timedelta(seconds=task.time_remaining or 0)
            self._log_line(f"Rounds: {task.completed:,.0f} of {task.total:,.0f}, {remaining_time} left")

    def _log_line(self, line: str) -> None:
        self._last_log_time = time.monotonic()
        if not self._is_interactive:
            self._console.print(line, markup=False)
