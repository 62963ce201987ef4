"""`benchmarks/gpu.py` and the harness, as far as they can be tried without a GPU."""

import sys

import gpu
import psutil
import pytest
import torch
from harness import Measured, race, ratio
from models import MAJOR

needs_version_4 = pytest.mark.skipif(MAJOR < 4, reason="the peers are TransformerLens 4's")


def test_a_race_takes_turns_and_a_ratio_is_its_range():
    order = []
    ours, peer = race(lambda: order.append("ours"), lambda: order.append("peer"), device="cpu")
    assert order == ["ours", "peer"] * 3 and len(ours.times) == len(peer.times) == 3
    assert ratio(Measured(6, 0, None, (6, 9, 8)), Measured(1, 0, None, (3, 1, 2))) == "2.0x to 9.0x"
    assert ratio(Measured(6, 0, None, (6,)), Measured(3, 0, None, (3,))) == "2.0x (one run)"


def test_it_refuses_without_a_gpu(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "-o", str(tmp_path / "table.md")])
    with pytest.raises(SystemExit, match="2"):
        gpu.main()
    assert "no CUDA GPU" in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_a_process_that_runs_on_is_stopped_and_its_rows_are_kept(tmp_path):
    script = """import os, time; print(os.getpid()); print('{"call": "first", "ours": "1 s"}'); time.sleep(600)"""
    outcome = gpu.run([sys.executable, "-S", "-c", script], 2, tmp_path / "log")
    assert outcome.code is None and not psutil.pid_exists(int(outcome.lines[0]))
    table = gpu.table("A machine", gpu.Outcome(["3 passed"], 0), outcome)
    assert "Tests: 3 passed" in table and "stopped at the time limit" in table and "| first | 1 s |" in table


@needs_version_4
def test_the_two_processes_share_one_limit(monkeypatch, tmp_path):
    allowed = []

    def use_all_the_time(command, seconds, log):
        allowed.append(seconds)
        return gpu.Outcome([], None)

    monkeypatch.setattr(gpu, "run", use_all_the_time)
    monkeypatch.setattr(gpu, "time", type("Clock", (), {"monotonic": lambda: sum(allowed)}))
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--rehearse", "-o", str(tmp_path / "table.md")])
    assert gpu.main() == 1 and len(allowed) == 2 and sum(allowed) <= 8 * 60 - 30


@pytest.mark.slow
@needs_version_4
def test_a_rehearsal_writes_every_row(monkeypatch, tmp_path):
    import gpu_cases

    monkeypatch.setattr(sys, "argv", ["gpu.py", "--rehearse", "-o", str(tmp_path / "table.md")])
    code, table = gpu.main(), (tmp_path / "table.md").read_text("utf-8")
    assert code == 0 and " passed" in table and "failed" not in table
    assert all(f"| `{name}` | " in table for name in gpu_cases.NAMES) and "x to " in table
