"""The `capkit` command: where it starts, its messages and its exit status. `app.py` has its subcommands."""

import atexit
import gc
import io
import logging
import os
import signal
import sys

from capkit.errors import NOTHING_DONE, SOME_FAILED, CapkitError, StoppedError, exit_status
from capkit.utils.display import printable, printable_lines

log = logging.getLogger("capkit")


class _StandardErrorHandler(logging.Handler):
    """Prints messages as plain text. It looks up standard error each time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable_lines(record.getMessage()), file=sys.stderr, flush=True)


def _set_up_output() -> None:
    log.handlers = [_StandardErrorHandler()]
    log.propagate = False
    is_rank_zero = os.environ.get("RANK", "0") == "0"  # under torchrun, the other processes report only errors
    log.setLevel(logging.INFO if is_rank_zero else logging.ERROR)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # the hub's client would log every retry before our message
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not fit the terminal's encoding


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # from 3.9 on, Triton reports each of its uncollected objects as a leak
        gc.freeze()


def _collect_garbage_less_often() -> None:
    """Imports make many objects and no garbage, and nothing needs collecting at exit. A short command notices both."""
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)


def _set_up_libraries() -> None:
    """Set what libraries read when they are imported."""
    from capkit.utils.cache import keep_in_cache
    from capkit.utils.prefetch import cpu_quota, usable_cores

    if cpu_quota():  # torch, NumPy and Arrow would start a thread for each of the host's cores
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
    keep_in_cache("torch", "triton", "cuda", "matplotlib")


def _is_plain_caption(arguments: list[str]) -> bool:
    """Whether the command is `capkit caption` with existing files or folders, and no option."""
    paths = arguments[1:]
    are_paths = all(not path.startswith("-") and os.path.exists(path) for path in paths)  # noqa: PTH110
    return arguments[:1] == ["caption"] and bool(paths) and are_paths


def _run(arguments: list[str]) -> None:
    """Run a command. A plain caption has nothing to parse, and loading Typer would take a fifth of its time."""
    if arguments and not {"--help", "--version"} & set(arguments):
        _set_up_libraries()
    if _is_plain_caption(arguments):
        from capkit.tasks.caption import caption

        result = caption(arguments[1:], out=sys.stdout)
        sys.exit(exit_status(result.captioned, result.failed))

    from capkit.cli.app import app

    app(prog_name="capkit")


def main() -> None:
    """Run the command line, and turn each expected error into a message and an exit status."""
    _collect_garbage_less_often()
    _set_up_output()
    try:
        _run(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # whoever read the output has left, as `head` does
        sys.stdout = io.StringIO()  # or Python would flush it again at exit, and complain
        sys.exit(SOME_FAILED)
    except StoppedError as stop:
        log.info("%s", stop)
        sys.exit(stop.exit_status)
    except CapkitError as error:
        log.error("Error: %s", error)
        sys.exit(NOTHING_DONE)
    except ModuleNotFoundError as error:
        log.error(
            "Error: this needs %s, which is not installed. A small install only runs the bundled model or an export, "
            "with `caption` or `serve`. For all else, run `pip install .` in a clone of capkit.",
            error.name,
        )
        sys.exit(NOTHING_DONE)
    except MemoryError:
        log.error("Error: out of memory. Use a smaller batch or model.")
        sys.exit(NOTHING_DONE)
    except OSError as error:
        place = f"{printable(error.filename)}: " if error.filename else ""
        log.error("Error: %s%s.", place, error.strerror or error)
        sys.exit(NOTHING_DONE)
