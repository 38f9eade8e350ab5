"""Print results. Untrusted text is printed literally: no control character or markup applies."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

lazy import rich.progress
lazy from rich.console import Console
lazy from rich.table import Column, Table
lazy from rich.text import Text

from finecut.formats.support.formatting import escape_unprintable, format_list
from finecut.formats.support.progress import Progress, ignore_progress


def format_token(text: str) -> str:
    """Quote a token, so that its leading and trailing spaces are visible."""
    return f'"{text}"'


def print_lines(*lines: str) -> None:
    for line in lines:
        print(escape_unprintable(line))


def print_numbered_item(number: int, lines: Sequence[str]) -> None:
    """Print one item of a numbered list."""
    print_lines(f"{number:3}. {lines[0]}", *(f"     {line}" for line in lines[1:]))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], limit: int = 20) -> None:
    """Print a blank line and the first `limit` rows, or nothing if `rows` is empty.

    On a terminal, cells wrap to fit its width. Otherwise each row is one line, however long.
    """
    if not rows:
        return
    columns = (Column(_to_literal_text(title), overflow="fold") for title in header)
    table = Table(*columns, box=None, padding=(0, 0, 0, 2))
    for row in rows[:limit]:
        table.add_row(*map(_to_literal_text, row))
    console = Console()
    options = console.options.update_width(console.width if sys.stdout.isatty() else sys.maxsize)
    print()
    # Console.print would add styles, and pad the last column with trailing spaces.
    for segments in console.render_lines(table, options, pad=False):
        print("".join(segment.text for segment in segments).rstrip())
    print_truncation_notice(len(rows), limit)


def print_truncation_notice(item_count: int, limit: int) -> None:
    if item_count > limit:
        print(f"  … and {item_count - limit:,} more; --json lists all.")


def print_omitted_files(file_names: Sequence[str]) -> None:
    if file_names:
        print_lines(f"Omitted {format_list(file_names)}: other, unedited copies of the weights.")


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback that draws one progress bar per stage on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return

    _, *columns = rich.progress.Progress.get_default_columns()
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bars:
        task_ids: dict[str, rich.progress.TaskID] = {}

        def update_bar(stage: str, completed: int, total: int) -> None:
            if stage not in task_ids:
                task_ids[stage] = bars.add_task(escape_unprintable(stage))
            bars.update(task_ids[stage], completed=completed, total=total)

        yield update_bar


def _to_literal_text(value: object) -> Text:
    """rich would parse markup and emoji codes in a str, but does not in a Text."""
    return Text(escape_unprintable(str(value)))
