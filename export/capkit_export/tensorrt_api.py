"""TensorRT 10, TensorRT 11 and TensorRT-RTX behind one name, with failures raised instead of returned."""

import importlib
import importlib.util
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

LIBRARIES = ("tensorrt", "tensorrt_rtx")

Result = TypeVar("Result")


class TensorRTError(Exception):
    """What failed, followed by what TensorRT logged."""


def installed_libraries() -> list[str]:
    return [name for name in LIBRARIES if importlib.util.find_spec(name)]


def host_platform() -> str:
    return f"{platform.system()}-{platform.machine()}".lower()


def read_cache(path: Path) -> bytes:
    """TensorRT's caches only save time, so one that cannot be read or written is done without."""
    with suppress(OSError):
        return path.read_bytes()
    return b""


def write_cache(path: Path, content: Any) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(content)
        draft.replace(path)


class TensorRT:
    """`api` is the library's module. Its objects must be made with `logger`, and may not outlive it."""

    def __init__(self, library: str) -> None:
        try:
            api: Any = importlib.import_module(library)
        except (ImportError, OSError) as error:
            raise TensorRTError(f"{library} does not load: {error}") from None
        self.api, self.library, self.version = api, library, str(api.__version__)
        messages: list[str] = []

        class Logger(api.ILogger):
            def __init__(self) -> None:
                api.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.Severity.WARNING):
                    messages.append(message)

        self.messages, self.logger = messages, Logger()

    @property
    def is_rtx(self) -> bool:
        return self.library == "tensorrt_rtx"

    def error(self, action: str) -> TensorRTError:
        log = "".join(f"\n  {message}" for message in self.messages[-10:]) or " It logged nothing."
        self.messages.clear()
        return TensorRTError(f"TensorRT could not {action}.{log}")

    def require(self, result: Result | None, action: str) -> Result:
        """Most calls report failure by returning None or False, and say why only in the log."""
        if result is None or result is False:
            raise self.error(action)
        return result


@cache
def open_tensorrt(library: str) -> TensorRT:
    """One for the life of the process, since TensorRT keeps using the first logger that it is given."""
    return TensorRT(library)
