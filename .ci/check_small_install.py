"""Check the environment that runs this: it is small, has no torch, and captions with the bundled model and an export.

python check_small_install.py EXPORT CAT_PHOTO
"""

import importlib.util
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

MAX_MEGABYTES = 450
MAX_FIRST_RUN_KILOBYTES = 1_200_000  # of memory
CAPKIT = Path(sys.executable).with_name("capkit")
fetch = build_opener(ProxyHandler({})).open


def wait_until_healthy(address: str) -> None:
    for _ in range(120):
        try:
            fetch(f"{address}/health").close()
            return
        except URLError:
            time.sleep(0.5)
    sys.exit("The server did not become healthy.")


def served_caption(export: str, photo: Path) -> str:
    """Start the server, fetch its page and one caption, and stop it."""
    command = [str(CAPKIT), "serve", "--model", export, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            matches = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            address = next(match for match in matches if match)[0]
            wait_until_healthy(address)
            assert b"<html" in fetch(address).read()
            request = Request(f"{address}/v1/captions", photo.read_bytes(), {"Content-Type": "image/jpeg"})
            return json.load(fetch(request))["caption"]
        finally:
            server.terminate()


def first_caption(photo: str) -> str:
    """Caption with the bundled model and an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        caption = subprocess.check_output(
            [CAPKIT, "caption", photo], text=True, env=os.environ | {"CAPKIT_CACHE": cache}
        )
    kilobytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    assert kilobytes < MAX_FIRST_RUN_KILOBYTES, kilobytes
    return caption.strip()


def main(export: str, photo: str) -> None:
    megabytes = sum(file.lstat().st_size for file in Path(sys.prefix).rglob("*")) / 1e6
    assert megabytes < MAX_MEGABYTES, megabytes
    assert importlib.util.find_spec("torch") is None
    assert "cat" in first_caption(photo).split()
    caption = subprocess.check_output([CAPKIT, "caption", photo, "--model", export], text=True).strip()
    assert "cat" in caption.split(), caption
    assert served_caption(export, Path(photo)) == caption
    print(f"{megabytes:.0f} MB captions and serves: {caption}")


if __name__ == "__main__":
    main(*sys.argv[1:])
