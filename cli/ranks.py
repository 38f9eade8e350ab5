"""Run a command as one rank of an `mlx.launch` job."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from typer import Exit

lazy from finecut.runtime.ranks import SINGLE_PROCESS, Ranks, SharedError, is_launched, join_ranks


@contextmanager
def run_on_ranks() -> Iterator[Ranks]:
    """Run the block on every rank, then exit on all but rank 0.

    Only rank 0 prints the result, writes the outputs and sets the job's exit code.
    """
    has_launcher, ranks, should_continue = is_launched(), SINGLE_PROCESS, False
    try:
        with join_ranks() as ranks:
            yield ranks
        should_continue = ranks.rank == 0
    except SharedError:
        if ranks.rank == 0:
            raise
    finally:
        # When one rank fails, the launcher terminates all, including one that prints the error.
        if has_launcher and not should_continue:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not should_continue:
        raise Exit
