"""Download only some tensors of a safetensors file on the Hugging Face Hub, such as one tower of two.

Such a file is the length of its header in 8 bytes, the header in JSON, and then the tensors in the order of their
names. So those with one prefix lie together, and one request for a range of bytes gets them.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import build_hf_headers

from capkit.utils.files import atomic
from capkit.utils.progress import progress

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_MEGABYTE = 1_000_000


class NoSuchPartError(Exception):
    """The tensors cannot be had on their own: the server serves no ranges, or they do not lie together in that file."""


@contextmanager
def _byte_range(url: str, start: int, stop: int) -> Iterator[Any]:
    """Yield the response that holds these bytes of a file."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    session = huggingface_hub.get_session()
    with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            raise NoSuchPartError
        yield response


def _read_header(url: str) -> tuple[dict[str, Any], int]:
    """Return each tensor's description by its name, and where in the file the tensors begin."""
    with _byte_range(url, 0, _LENGTH_BYTES) as response:
        length = int.from_bytes(response.read(), "little")
    if length > _LONGEST_HEADER:
        raise NoSuchPartError
    with _byte_range(url, _LENGTH_BYTES, _LENGTH_BYTES + length) as response:
        return json.loads(response.read()), _LENGTH_BYTES + length


def _encode_header(tensors: dict[str, Any], shift: int) -> bytes:
    """Return the start of a file that holds these tensors, each `shift` bytes earlier."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name, tensor in tensors.items():
        header[name] = tensor | {"data_offsets": [offset - shift for offset in tensor["data_offsets"]]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # so that the tensors are aligned
    return len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded


def download_tensors(url: str, prefix: str, file: Path) -> None:
    """Write the tensors whose names start with `prefix` into a new safetensors file, or raise NoSuchPartError."""
    header, tensors_start = _read_header(url)
    wanted = {name: tensor for name, tensor in header.items() if name.startswith(prefix)}
    spans = [tensor["data_offsets"] for tensor in wanted.values()]
    if not spans:
        raise NoSuchPartError
    start = min(spans)[0]
    stop = max(spans)[1]
    if sum(end - begin for begin, end in spans) != stop - start:
        raise NoSuchPartError

    received = 0
    with (
        atomic(file) as temporary,
        temporary.open("wb") as written,
        _byte_range(url, tensors_start + start, tensors_start + stop) as response,
        progress("Megabytes downloaded", math.ceil((stop - start) / _MEGABYTE)) as advance,
    ):
        written.write(_encode_header(wanted, start))
        for megabyte in response.iter_bytes(_MEGABYTE):
            received += written.write(megabyte)
            advance(1)
        if received != stop - start:
            raise EOFError(f"{received} of {stop - start} bytes arrived")
