"""Limits on the size and the pace of uploads."""

import select
import tempfile
from contextlib import ExitStack, suppress
from unittest import mock

import pytest

from capkit.serve import uploads
from tests.serve.support import FORM, PATIENCE, answer_on, caption_of, form, wait_until

CHUNKED = {"Content-Length": None, "Transfer-Encoding": "chunked"}
LIMIT = 3_000_000  # the shared server's


def chunk(content):
    return b"%x\r\n%b\r\n" % (len(content), content)


def fill_the_memory(server, connections):
    """Begin as many uploads of 10,000 bytes as fit, each lacking its last byte."""
    count = uploads.LARGEST_UPLOADS_AT_ONCE
    begun = [server.begin(bytes(9_999), headers={"Content-Length": 10_000}) for _ in range(count)]
    server.wait_for("capkit_upload_bytes", count * 9_999)
    return [connections.enter_context(connection) for connection in begun]


@pytest.mark.parametrize(
    ("path", "headers"), [("/v1/captions", {}), ("/v1/captions", FORM), ("/v1/chat/completions", {})]
)
def test_too_large_a_body_is_refused_before_it_ends(server, path, headers):
    with server.begin(b"", path, {**headers, "Content-Length": LIMIT + 1}) as connection:
        answer_on(connection).refused(413, "3 MB")
    unfinished = chunk(form([("large.png", bytes(LIMIT))]))
    with server.begin(unfinished, path, headers | CHUNKED) as connection:
        answer_on(connection).refused(413, "3 MB")
        assert server.metric("capkit_upload_bytes") == 0


def test_a_body_of_just_the_limit_is_accepted_whole_or_in_chunks(server, photos):
    padded = photos["red"].ljust(LIMIT, b"\0")
    assert server.post(padded).json()["caption"] == caption_of("red")
    chunks = chunk(padded[:7]) + chunk(padded[7:]) + chunk(b"")
    assert server.post(chunks, headers=CHUNKED).json()["caption"] == caption_of("red")


def test_a_client_that_sends_everything_before_it_reads_still_gets_the_refusal(server):
    server.post(bytes(10 * LIMIT), headers={"Connection": "close"}).refused(413)


def test_a_client_that_asks_first_is_not_invited_to_send_too_much(server):
    with server.begin(b"", headers={"Content-Length": LIMIT + 1, "Expect": "100-continue"}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_form_may_hold_as_many_files_as_the_queue(server, photos):
    assert len(server.post(form([("a.png", photos["red"])] * 8), headers=FORM).json()["results"]) == 8
    server.post(form([("a.png", photos["red"])] * 9), headers=FORM).refused(413, "8 images")


def test_a_large_file_in_a_form_stays_in_memory(server, photos):
    body = form([("large.png", photos["red"] + bytes(2_500_000))])
    with mock.patch.object(tempfile.SpooledTemporaryFile, "rollover") as move_to_disk:
        [result] = server.post(body, headers=FORM).json()["results"]
    assert result["caption"] == caption_of("red")
    move_to_disk.assert_not_called()


def test_stalled_uploads_hold_no_place_in_the_queue_and_only_the_bytes_that_they_sent(server, photos):
    with ExitStack() as connections:
        for _ in range(30):
            connections.enter_context(server.begin(b"12345", headers={"Content-Length": LIMIT}))
        server.wait_for("capkit_upload_bytes", 150)
        assert server.post(photos["red"]).json()["caption"] == caption_of("red")
    server.wait_for("capkit_upload_bytes", 0)


def test_uploads_that_keep_pace_are_not_pushed_out_of_a_full_memory(start, photos, monkeypatch):
    monkeypatch.setattr(uploads, "SLOW_SECONDS", PATIENCE)
    server = start(max_upload_mb=0.01)
    with ExitStack() as connections:
        fill_the_memory(server, connections)
        server.post(photos["red"]).refused(429, "memory")


def test_a_slow_upload_is_ended_once_memory_is_short(start, photos, monkeypatch):
    monkeypatch.setattr(uploads, "SLOW_SECONDS", PATIENCE)
    monkeypatch.setattr(uploads, "STALL_SECONDS", 2 * PATIENCE)
    server = start(max_upload_mb=0.01)
    with ExitStack() as connections:
        stalled = fill_the_memory(server, connections)
        monkeypatch.setattr(uploads, "SLOW_SECONDS", 0)
        [ended], _, _ = select.select(stalled, [], [], PATIENCE)
        monkeypatch.setattr(uploads, "SLOW_SECONDS", PATIENCE)
        answer_on(ended).refused(408, "stalled")
        assert server.post(photos["red"]).json()["caption"] == caption_of("red")
        assert server.metric("capkit_upload_bytes") == (len(stalled) - 1) * 9_999


def test_an_upload_that_only_trickles_is_ended(start, monkeypatch):
    monkeypatch.setattr(uploads, "STALL_SECONDS", 0.3)
    with start().begin(b"", headers={"Content-Length": 1_000_000}) as connection:

        def is_answered_after_one_more_byte():
            connection.sendall(b"x")
            return select.select([connection], [], [], 0)[0]

        wait_until(is_answered_after_one_more_byte)
        answer_on(connection).refused(408, "stalled")


def test_a_connection_whose_headers_never_end_is_dropped_but_one_that_waits_for_the_model_is_not(
    start, watched, photos, monkeypatch
):
    monkeypatch.setattr(uploads, "STALL_SECONDS", 0.3)
    server = start()
    watched.may_run.clear()
    with server.begin(photos["red"]) as waiting:
        for sent in (b"", b"POST /v1/captions HTTP/1.1\r\nHost: loc"):
            with server.connect() as silent, suppress(ConnectionResetError):
                silent.sendall(sent)
                assert silent.recv(1) == b""
        watched.may_run.set()
        assert answer_on(waiting).json()["caption"] == caption_of("red")
