import pytest

from capkit_export.engine import run_module
from capkit_export.tensorrt_api import TensorRTError


def test_a_child_that_hangs_is_ended_and_named(tmp_path, monkeypatch):
    (tmp_path / "hanging_kernel.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TensorRTError, match="The check did not end"):
        run_module("hanging_kernel", "", "The check", timeout=0.1)
