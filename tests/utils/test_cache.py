import logging
import os
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler
from pathlib import Path
from queue import Queue

from capkit.utils.cache import cache_entry, key_of


def test_names_that_are_not_utf_8_get_their_own_keys():
    names = [os.fsdecode(b"caf\xe9.png"), os.fsdecode(b"caf\xe8.png"), "café.png"]
    assert len({key_of([name]) for name in names}) == 3


def test_waiting_for_an_entry_is_said_and_ends_when_it_is_made(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CAPKIT_CACHE", str(tmp_path))
    caplog.set_level(logging.INFO, "capkit.utils.files")
    records = Queue()
    monkeypatch.setattr(logging.getLogger("capkit.utils.files"), "handlers", [QueueHandler(records)])

    def is_ready_for_another():
        with cache_entry("graphs", "one", Path.exists) as (_, is_ready):
            return is_ready

    with ThreadPoolExecutor(1) as pool, cache_entry("graphs", "one", Path.exists) as (entry, _):
        assert records.empty()
        other = pool.submit(is_ready_for_another)
        assert str(entry.parent) in records.get(timeout=30).getMessage()
        entry.mkdir()
    assert other.result()
