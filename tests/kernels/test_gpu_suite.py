"""The GPU suite's logic, with trivial parts."""

import json
import sys

import pytest

from benchmarks import gpu_suite
from benchmarks.gpu_suite import Outcome, Part, Suite, compare_with_targets
from tests.support import ROOT

ROW = {"runtime": "fused", "batch": 1, "stage": "captioner", "p50_ms": 1.25, "per_second": 800.0}


def part(name, code="pass", seconds=60, **options):
    return Part(name, [sys.executable, "-S", "-c", code], seconds, **options)


def run(monkeypatch, out, groups, *arguments):
    monkeypatch.setattr(gpu_suite, "plan", lambda options, work: groups)
    status = gpu_suite.main(["--out", str(out), *arguments])
    lines = (out / "summary.jsonl").read_text().splitlines()
    return status, {entry["name"]: entry for entry in map(json.loads, lines)}


def test_a_part_that_fails_or_hangs_costs_only_itself(monkeypatch, tmp_path, capsys):
    groups = [
        [part("fails", "raise SystemExit('the cause')"), Part("cannot start", [str(tmp_path / "absent")], 60)],
        [part("hangs", "import time; time.sleep(600)", seconds=0.2)],
        [part("fused", f"print({json.dumps({'results': [ROW]})!r})")],
        [part("last", f"print(open({str(tmp_path / 'summary.jsonl')!r}).read())")],
    ]
    status, summary = run(monkeypatch, tmp_path, groups)
    assert status == 1
    assert {name: entry["status"] for name, entry in summary.items()} == {
        "fails": "failed",
        "cannot start": "failed",
        "hangs": "ran out of time",
        "fused": "passed",
        "last": "passed",
    }
    assert "the cause" in (tmp_path / "fails.err").read_text()
    assert summary["fails"]["last_lines"] == ["the cause"]
    assert summary["fused"]["results"] == [ROW]
    assert '"p50_ms": 1.25' in (tmp_path / "last.out").read_text()  # the row was written before the suite ended
    printed = capsys.readouterr().out
    assert "| the cause" in printed
    assert "batch 1, ms: 1.25 (at most 1.0: missed)" in printed


def test_a_part_imports_from_the_users_own_path(monkeypatch, tmp_path):
    (tmp_path / "carried.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    _, summary = run(monkeypatch, tmp_path / "out", [[part("imports", "import carried")]])
    assert summary["imports"]["status"] == "passed"


def test_a_missing_tool_is_skipped_and_is_no_failure(monkeypatch, tmp_path):
    missing = part("missing", "raise SystemExit(1)", needs=("sh", "no-such-sanitizer"))
    present = part("present", needs=("sh", "no_such_module|PIL", "pillow"))
    status, summary = run(monkeypatch, tmp_path, [[missing, present]])
    assert status == 0
    assert (summary["missing"]["status"], summary["missing"]["detail"]) == ("skipped", "needs no-such-sanitizer")
    assert summary["present"]["status"] == "passed"


def test_the_deadline_ends_a_part_and_starts_no_other(tmp_path):
    suite = Suite(tmp_path, tmp_path, seconds=0.5)
    suite.run_together([part("long", "import time; time.sleep(600)", seconds=600)])
    suite.run_together([part("late")])
    assert [outcome.status for outcome in suite.outcomes][1:] == ["not started"]
    assert suite.exit_status == 1


def test_only_runs_the_named_parts_and_refuses_an_unknown_name(monkeypatch, tmp_path):
    groups = [[part("model"), part("first")], [part("second")]]
    assert run(monkeypatch, tmp_path, groups, "--only", "second")[1].keys() == {"model", "second"}
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch, tmp_path, groups, "--only", "third")


def test_each_target_is_met_missed_or_not_measured():
    outcomes = [
        Outcome("fused", "passed", results=[ROW]),
        Outcome("compile", "passed", results=[ROW | {"p50_ms": 2.0}]),
        Outcome("fused-256", "ran out of time"),
        Outcome("bundled", "passed", results=[ROW, ROW | {"stage": "total", "p50_ms": 2.0}]),
    ]
    assert [line.partition(": ")[2] for line in compare_with_targets(outcomes)] == [
        "1.25 (at most 1.0: missed)",
        "1.60 (at least 2: missed)",
        "not measured",
        "2.00 (at most 2.5: met)",
    ]


def test_the_real_parts_name_real_files_and_the_targets_fit_in_the_default_time(tmp_path):
    checks = gpu_suite.checking_parts()
    timed = gpu_suite.timed_parts(tmp_path, on_gpu=True)
    for word in (word for real_part in checks + timed for word in real_part.command):
        if word.startswith("tests/"):
            assert (ROOT / word).exists()
        if word.startswith("benchmarks."):
            assert (ROOT / f"{word.replace('.', '/')}.py").exists()
    targets = timed[:4]
    assert {target.name for target in targets} == {"fused", "fused-256", "bundled", "compile"}
    assert max(check.seconds for check in checks) + sum(target.seconds for target in targets) <= 570
