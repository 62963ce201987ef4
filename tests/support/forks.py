"""Separate processes that can be killed or capped. They are forked from one server, so that imports are paid once."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback

import torch
from tqdm import tqdm

_PRELOADED = [
    "tl_circuits._api",
    "tl_circuits.cli",
    "transformer_lens.model_bridge",
    "transformer_lens.model_bridge.sources.native",
    "torch._dynamo",
    "datasets",
    "pytest",
]
_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "open")


def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def _answer(pipe, function, arguments):
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leak.
    try:
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


class Child:
    def __init__(self, function, *arguments):
        self.pipe, theirs = _context().Pipe(duplex=False)
        self.process = _context().Process(target=_answer, args=(theirs, function, arguments), daemon=True)
        self.process.start()
        theirs.close()

    def result(self):
        """What the function returned, or "killed"."""
        try:
            assert self.pipe.poll(300), "the child hangs"
            value, failure = self.pipe.recv()
        except EOFError:
            self.process.join()
            assert self.process.exitcode == -signal.SIGKILL
            return "killed"
        finally:
            self.process.kill()
            self.process.join()
        assert failure is None, failure
        return value


def die_at(count, folder):
    """Kill this process just before its `count`th step on the disk in `folder`. The list grows with each step."""
    steps = []

    def watch(event, arguments):
        is_flush = event == "flush"
        if is_flush or (event in _CHANGES and str(arguments[0]).startswith(str(folder))):
            if len(steps) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            steps.append(event)

    def half_written(descriptor, fsync=os.fsync):
        if len(steps) == count and os.path.isfile(descriptor):  # noqa: PTH113
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        watch("flush", ())
        fsync(descriptor)

    os.fsync = half_written
    sys.addaudithook(watch)
    return steps


def command_line(*arguments):
    """The exit code of `tl-circuits`, run in this process."""
    from tl_circuits import cli

    sys.argv = ["tl-circuits", *map(str, arguments)]
    try:
        cli.main()
    except SystemExit as exit:
        return exit.code
