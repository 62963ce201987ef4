import gc
import importlib
import os
import shutil
import signal
import threading

import pytest
import stand_in
import torch
from models import GPUS, HOSTS, InFloat64

import tl_circuits as tlc

os.environ["TQDM_DISABLE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with Ctrl-C ignored.
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
if IS_WORKER:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)  # Before pytest-xdist reads its options.
def pytest_cmdline_main(config):
    """Use up to four cores, unless files are named or `-n` is given."""
    options = config.option
    if not IS_WORKER and getattr(options, "numprocesses", 0) is None and not options.file_or_dir:
        options.numprocesses, options.maxprocesses = "auto", 4


def pytest_collection_finish():
    """The libraries hold a million objects for good, and every full garbage collection would walk them all."""
    if IS_WORKER:
        importlib.import_module("transformer_lens")
    gc.freeze()


@pytest.fixture(params=HOSTS)
def host(request):
    """Each class of model that the installed TransformerLens has."""
    return request.param


@pytest.hookimpl(trylast=True)  # After pytest has grouped the tests by their fixtures.
def pytest_collection_modifyitems(items):
    """Registering the stand-in device can't be undone, so its tests come last."""
    items[:] = sorted(items, key=lambda item: item.get_closest_marker("stand_in") is not None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("stand_in"):
        if not stand_in.IS_POSSIBLE:
            pytest.skip("this PyTorch is too old for a device written in Python")
        stand_in.register()


REAL_GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in GPUS]


@pytest.fixture(params=[pytest.param(stand_in.NAME, marks=pytest.mark.stand_in), *REAL_GPUS])
def second_device(request):
    """The stand-in device, and each kind of GPU that this machine has."""
    return request.param


@pytest.fixture(
    params=["cpu", pytest.param(stand_in.NAME, marks=[pytest.mark.stand_in, pytest.mark.exhaustive]), *REAL_GPUS]
)
def device(request):
    """The CPU as well. The stand-in is slow, so plain `pytest` leaves it to test_device.py."""
    return request.param


@pytest.fixture
def in_float64():
    with InFloat64():
        yield


@pytest.fixture(scope="session")
def mini_0l():
    return tlc.load("mini-0l", device="cpu")


@pytest.fixture(scope="session")
def mini_1l():
    return tlc.load("mini-1l", device="cpu")


@pytest.fixture(scope="session")
def mini_2l():
    return tlc.load("mini-2l", device="cpu")


@pytest.fixture(scope="session")
def library_text(mini_2l):
    return tlc.read_corpus(tokenizer=mini_2l)


@pytest.fixture(scope="session")
def circuit(mini_2l):
    return tlc.induction_circuit(mini_2l)


@pytest.fixture(scope="session")
def marked_up_model():
    """A model with tokens that a careless page would obey."""
    tokenizer = tlc.read_corpus(["plain words"], vocab_size=257).tokenizer
    tokenizer.add_tokens(["<b>", "</script>", "&amp;", "<img src=x>", "<!--"])
    return tlc.attn_only(2, tokenizer=tokenizer, d_model=16, n_heads=2, d_head=4, n_ctx=40, device="cpu")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
