"""Run the CUDA benchmarks and then the CUDA tests, in under eight minutes, with no network, and write their table.

Each runs in a process of its own, which is stopped when its time is up. The table is rewritten as each row ends.
It uses this checkout, and needs only the package's dependencies. Without pytest, the tests are left out.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

HERE = Path(__file__).parent
SECONDS = 450  # For the two processes. The rest of the eight minutes is for starting this one and stopping those.
BENCHMARKS_SHARE = 0.7  # The tests also get any of this that the benchmarks don't use.
COLUMNS = ("ours", "peer", "speed-up", "note")


@dataclass(frozen=True)
class Outcome:
    lines: list[str]
    code: int | None  # None if it has not ended by itself.

    @property
    def summary(self) -> str:
        if self.code is None:
            return "not finished"
        return self.lines[-1] if self.lines else f"exited with {self.code}"


def run(command: list[str], seconds: float, log: Path, show: Callable[[Outcome], object]) -> Outcome:
    """Run a command offline, for this long at most. `show` is given its output so far, every second."""
    search_path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": search_path, "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1", "PYTHONUNBUFFERED": "1"}
    deadline = time.monotonic() + seconds
    with log.open("wb") as file:
        process = subprocess.Popen(command, cwd=HERE.parent, env=os.environ | settings, stdout=file, stderr=file)
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
            outcome = Outcome(log.read_text("utf-8", errors="replace").splitlines(), process.returncode)
            show(outcome)
            if outcome.code is not None or time.monotonic() > deadline:
                return outcome
    finally:
        if process.poll() is None:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver may not die at once.
        process.wait(5)


def table(machine: str, benchmarks: Outcome, tests: Outcome) -> str:
    rows = [json.loads(line) for line in benchmarks.lines if line.startswith('{"call"') and line.endswith("}")]
    lines = [
        f"{machine}, torch {torch.__version__}, TransformerLens {version('transformer-lens')}, random weights.",
        "",
        f"Benchmarks: {benchmarks.summary}",
        "",
        f"Tests: {tests.summary}",
        "",
        "| Call | Ours | Peer's | Speed-up | Note |",
        "|---|---|---|---|---|",
    ]
    for row in rows:
        cells = [row["call"], *(row.get(column, "") for column in COLUMNS)]
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-results.md"), help="logs are written beside it")
    parser.add_argument("--rehearse", action="store_true", help="try the command itself, at tiny sizes and on the CPU")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch finds no CUDA GPU. Run this where there is one, or try the command with --rehearse.")
    if int(version("transformer-lens").split(".")[0]) < 4:
        parser.error("The benchmarks' peers need TransformerLens 4. Upgrade it.")
    output = options.output.resolve()
    if output.is_dir() or not output.parent.is_dir():
        parser.error(f"Cannot write {output}. Name a file in a folder that exists.")

    pytest = [sys.executable, "-m", "pytest", "-q", *(["-n", "0"] if find_spec("xdist") else [])]
    cases = [sys.executable, str(HERE / "gpu_cases.py")]
    if options.rehearse:
        machine = "A rehearsal on the CPU at tiny sizes, whose figures mean nothing"
        pytest += ["tests/test_stand_in.py", "-k", "counts_transfers"]
        cases += ["cpu", "tiny"]
    else:
        machine = torch.cuda.get_device_name()
        pytest += ["-m", "gpu and not download"]
        cases += ["cuda", "full"]

    def write(benchmarks: Outcome, tests: Outcome) -> None:
        output.write_text(table(machine, benchmarks, tests), encoding="utf-8")

    deadline = time.monotonic() + SECONDS
    tests = Outcome(["not run" if find_spec("pytest") else "not run, since pytest is not installed"], 0)
    log = output.with_suffix(".benchmarks.log")
    benchmarks = run(cases, SECONDS * BENCHMARKS_SHARE, log, partial(write, tests=tests))
    if find_spec("pytest"):
        tests = run(pytest, deadline - time.monotonic(), output.with_suffix(".tests.log"), partial(write, benchmarks))
    print(output.read_text("utf-8"))
    return 0 if tests.code == benchmarks.code == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
