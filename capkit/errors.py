"""The errors that users are expected to meet, and the exit statuses of a command."""

from collections.abc import Iterable, Sequence

ALL_DONE = 0
SOME_FAILED = 1
NOTHING_DONE = 2


class CapkitError(Exception):
    """A failure whose message names the cause and the fix. The command line prints it without a traceback."""


class PhotoError(CapkitError):
    """One photo cannot be read. Work on the others can go on."""


class UnavailableError(CapkitError):
    """A runtime, device or precision cannot work on this machine."""


class DisagreementError(UnavailableError):
    """A fast path does not compute what torch does, so it may not be used."""


class OutOfMemoryError(CapkitError):
    """A GPU has too little free memory."""

    def __init__(self, device: str) -> None:
        super().__init__(f"{device} ran out of memory. Use a smaller batch, or stop other programs on that GPU.")


class StoppedError(CapkitError):
    """A signal asked for the work to stop, and it has been saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def exit_status(done: int, failed: int) -> int:
    """Return the status of a command that finished `done` inputs and could not finish `failed` others."""
    if not failed:
        return ALL_DONE
    return SOME_FAILED if done else NOTHING_DONE


def some_of(names: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """List the first few names for a message, and count the rest."""
    listed = [str(name) for name in names]
    shown = listed[:most]
    if len(listed) > most:
        shown.append(f"and {len(listed) - most} more")
    return separator.join(shown)


def report_together(problems: Sequence[str]) -> None:
    """Raise one error that lists all the problems, if there are any, so that a user mends a file in one go."""
    if not problems:
        return
    heading = f"{len(problems)} problems:\n  " if len(problems) > 1 else ""
    raise CapkitError(heading + some_of(problems, most=20, separator="\n  "))
