import os
import signal
import threading

import pytest
import torch
from models import DEVICES, HOSTS

import tl_circuits as tlc

os.environ["TQDM_DISABLE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with Ctrl-C ignored.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(params=HOSTS)
def host(request):
    """Each class of model that the installed TransformerLens has."""
    return request.param


@pytest.fixture(params=["cpu", "cuda", "mps"])
def device(request):
    if request.param not in DEVICES:
        pytest.skip(f"this machine has no {request.param} device")
    return request.param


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
