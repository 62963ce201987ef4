"""An analysis that runs out of memory is done in smaller pieces, or refused."""

import subprocess
import sys

import pytest
import torch
from counting import Allocator
from models import close, n_hooks, random_model, random_tokens

import tl_circuits as tlc
from tl_circuits.core import memory

CALLS = {
    "trace": lambda m, x: tlc.trace(m, x, x.roll(1, 1), target=3, n_paths=0),
    "patch": lambda m, x: tlc.patch(m, x, x.roll(1, 1), target=3, nodes=["L0H0", "L0H1"]),
    "evaluate": lambda m, x: tlc.evaluate(m, [("embed", "logits")], x, x.roll(1, 1), target=3, controls=1),
    "head_scores": lambda m, x: tlc.head_scores(m, "previous_token", x),
}


@pytest.fixture(scope="module")
def model():
    return random_model(n_ctx=40)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CALLS)
def test_pieces_are_halved_until_they_fit(model, name, monkeypatch):
    """The allocator has a third of what the call would take, and no estimate is told so."""
    monkeypatch.setattr(memory, "NEGLIGIBLE", 1)
    tokens = random_tokens(model, batch=12, length=40)
    expected, count = CALLS[name](model, tokens), n_hooks(model)
    with Allocator() as unlimited:
        CALLS[name](model, tokens)
    with Allocator(unlimited.peak / 3) as limited:
        answer = CALLS[name](model, tokens)
    close(answer.tensor, expected.tensor, 1e-4)
    assert limited.n_failures > 0 == unlimited.n_failures and n_hooks(model) == count


@pytest.mark.exhaustive
def test_it_is_refused_when_one_row_does_not_fit(model):
    tokens = random_tokens(model, batch=2, length=40)
    expected, count = CALLS["trace"](model, tokens), n_hooks(model)
    with Allocator(60_000), pytest.raises(tlc.CircuitsError, match="trace ran out of memory, even with one row"):
        CALLS["trace"](model, tokens)
    assert n_hooks(model) == count
    close(CALLS["trace"](model, tokens).tensor, expected.tensor)


def test_an_iterator_is_never_read_twice(model, monkeypatch):
    monkeypatch.setattr(memory, "NEGLIGIBLE", 1)
    tokens = random_tokens(model, batch=12, length=40)
    with Allocator(10**6), pytest.raises(tlc.CircuitsError, match="iterator"):
        tlc.patch(model, tokens, tokens.roll(1, 1), target=3, nodes=iter(["L0H0", "L0H1"]))


def test_another_error_is_not_taken_for_a_shortage(model):
    def fail(activation, hook):
        raise RuntimeError("my own fault")

    with model.hooks([("hook_embed", fail)]), pytest.raises(RuntimeError, match="my own fault"):
        CALLS["patch"](model, random_tokens(model))


def test_pieces_follow_the_memory_that_is_free(monkeypatch):
    for free, n_rows in ((8_000, 10), (80_000, 100), (10, 1)):
        monkeypatch.setattr(memory, "free_bytes", lambda device, free=free: free)
        assert memory.rows_at_once(1000, 100, torch.zeros(0)) == n_rows


UNDER_A_CAP = """
import resource, psutil, torch, tl_circuits as tlc
model = tlc.attn_only(2, d_vocab=50_000, d_model=64, n_ctx=1000, device="cpu")
ids = torch.randint(1, 50_000, (150, 1000), generator=torch.Generator().manual_seed(0))
tlc.trace(model, ids[:1, :4], ids[1:2, :4], target=7)
cap = psutil.Process().memory_info().vms + 10**9
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
calls = [
    lambda: tlc.ablate_except(model, [("embed", "logits")], reference=ids[:, :500]),
    lambda: tlc.trace(model, ids[:50, :20], ids[50:100, :20], metric=lambda logits, _: logits[:, -1, 7]),
    lambda: tlc.explain(model, ids[0], corrupt=ids[1]),
    lambda: tlc.trace(model, ids[:2], ids[2:4], target=7),
]
for call in calls:
    try:
        call()
        print("done")
    except tlc.CircuitsError as error:
        print("refused" if "memory" in str(error) or "GB free" in str(error) else error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it sets Linux's limit on a process")
def test_with_one_gigabyte_free_each_call_is_done_or_refused():
    finished = subprocess.run([sys.executable, "-c", UNDER_A_CAP], capture_output=True, text=True, check=False)
    outcomes = finished.stdout.split()
    assert finished.returncode == 0, finished.stderr
    assert len(outcomes) == 4 and set(outcomes) <= {"done", "refused"} and outcomes[0] == outcomes[-1] == "done"
