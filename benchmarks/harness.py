"""Times and peak memory, each case in a process of its own so that one's heap can't hide another's."""

import argparse
import ctypes
import gc
import json
import os
import platform
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import psutil
import torch

# For a busy machine: `ONE_CORE=1` counts the processor's time on one thread, in one round.
ONE_CORE = os.environ.get("ONE_CORE") == "1"
_clock, _ROUNDS = (time.process_time, 1) if ONE_CORE else (time.perf_counter, 3)
if ONE_CORE:
    torch.set_num_threads(1)

Case = Callable[[argparse.Namespace], dict[str, Any]]


@dataclass(frozen=True)
class Measured:
    seconds: float  # The best time.
    megabytes: float
    value: Any
    times: tuple[float, ...]  # Every run's time, in order.

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.megabytes:,.0f} MB"


def _settle(device: str) -> None:
    gc.collect()
    if device.startswith("cuda"):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def measure(function: Callable[[], Any], device: str) -> Measured:
    _settle(device)
    process, done, cuda = psutil.Process(), threading.Event(), device.startswith("cuda")
    sizes = [torch.cuda.memory_allocated() if cuda else process.memory_info().rss]

    def watch() -> None:
        while not cuda and not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = _clock()
    try:
        with torch.no_grad():
            value = function()
        if device != "cpu":
            getattr(torch, torch.device(device).type).synchronize()
        seconds = _clock() - start
    finally:
        done.set()
        watcher.join()
    peak = torch.cuda.max_memory_allocated() if cuda else max(sizes)
    return Measured(seconds, (peak - sizes[0]) / 1e6, value, (seconds,))


def race(*functions: Callable[[], Any], device: str, rounds: int = _ROUNDS) -> list[Measured]:
    """Each one's best time and highest extra memory. They take turns, so that all meet the same noise."""
    runs: list[list[Measured]] = [[] for _ in functions]
    for _ in range(rounds):
        for function, own in zip(functions, runs, strict=True):
            own.append(measure(function, device))
    return [_best_of(own) for own in runs]


def _best_of(runs: list[Measured]) -> Measured:
    times = tuple(run.seconds for run in runs)
    return Measured(min(times), max(run.megabytes for run in runs), runs[-1].value, times)


def ratio(slower: Measured, faster: Measured, decimals: int = 1) -> str:
    """One's time over the other's, as its range over the rounds of their race."""
    if len(slower.times) != len(faster.times) or len(slower.times) == 1:
        return f"{slower.seconds / faster.seconds:.{decimals}f}x (one run)"
    ratios = [slow / fast for slow, fast in zip(slower.times, faster.times, strict=True)]
    return f"{min(ratios):.{decimals}f}x to {max(ratios):.{decimals}f}x"


def compared(ours: Measured, peer: Measured, bare: Measured | None = None) -> dict[str, Any]:
    """A row of the table, from one `race`."""
    row = {"ours": ours, "peer": peer, "speed-up": ratio(peer, ours)}
    if bare:
        row["bare products"] = f"{bare.seconds:.3g} s (ours is {ratio(ours, bare, decimals=2)})"
    return row


def main(cases: dict[str, Case], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="GPT-2's shape, with no download")
    parser.add_argument("--layers", type=int, default=32, help="of the model shaped like a 7B one")
    parser.add_argument("--pairs", help="a CSV of indirect-object pairs, in the form of MIB's")
    parser.add_argument("--here", action="store_true", help="run every case in this process")
    options = parser.parse_args()
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"unknown cases {sorted(unknown)}")
    names = options.cases or list(cases)
    if options.here:
        for name in names:
            print(name, json.dumps(cases[name](options), default=str), flush=True)
        return
    machine = torch.cuda.get_device_name() if options.device.startswith("cuda") else platform.machine()
    print(f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}, TL {version('transformer-lens')}")
    flags = [argument for argument in sys.argv[1:] if argument not in cases]
    for name in names:
        subprocess.run([sys.executable, sys.argv[0], name, "--here", *flags], check=True)
