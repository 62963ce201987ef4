"""The stand-in device computes, refuses and counts as the device tests need it to."""

import copy
import pickle
import threading

import pytest
import stand_in
import torch
from models import close
from stand_in import TO_CPU, TO_DEVICE

import tl_circuits as tlc

pytestmark = pytest.mark.stand_in

VALUES = torch.arange(6.0).view(2, 3)


def test_it_holds_its_own_copy_of_real_data():
    source = VALUES.clone()
    x = source.to(stand_in.NAME)
    source.zero_()
    x[1, 1:].mul_(10)  # An edit through a view.
    assert x.device.type == stand_in.NAME and x.tolist() == [[0, 1, 2], [3, 40, 50]]
    assert (x @ x.T).device == x.device and (x @ x.T).tolist() == [[5, 140], [140, 4109]]
    assert (x.long() % 3).tolist() == [[0, 1, 2], [0, 1, 2]]


def test_its_tensors_can_be_pickled_and_copied():
    x = VALUES.to(stand_in.NAME)
    copies = pickle.loads(pickle.dumps(x)), copy.deepcopy(x)
    x.zero_()
    assert all(other.device == x.device and other.tolist() == VALUES.tolist() for other in copies)


def test_gradients_flow_on_it_in_the_callers_thread():
    weight, threads = torch.ones(3, device=stand_in.NAME, requires_grad=True), []
    weight.register_hook(lambda _: threads.append(threading.current_thread()))
    with torch.inference_mode(False):  # As the trainer does. This switches autograd's threads back on.
        (VALUES.to(stand_in.NAME) @ weight).square().sum().backward()
    assert weight.grad.device == weight.device and threads == [threading.current_thread()]
    close(weight.grad, 2 * VALUES.sum(1) @ VALUES)


MIXTURES = {
    "sum": lambda x: x + VALUES,
    "product": lambda x: VALUES.T @ x,
    "einsum": lambda x: torch.einsum("ab,cb->ac", x, VALUES),
    "cat": lambda x: torch.cat([x, VALUES]),
    "gather": lambda x: x.gather(1, torch.zeros(2, 1, dtype=torch.long)),
    "mask": lambda x: x.masked_fill(VALUES > 2, 0),
    "indices into the CPU": lambda x: VALUES[x.argmax(0)],
    "into a number on the CPU": lambda x: torch.zeros(()).add_(x.sum()),
    "the CPU's generator": lambda x: torch.randn(2, generator=torch.Generator(), device=x.device),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_it_refuses_to_mix_devices(name):
    MIXTURES[name](VALUES)
    with pytest.raises(RuntimeError, match="same device"):
        MIXTURES[name](VALUES.to(stand_in.NAME))


COSTS = {
    "to": (lambda x: VALUES.to(x.device), [TO_DEVICE]),
    "tensor": (lambda x: torch.tensor([1, 2], device=x.device), [TO_DEVICE]),
    "a list of indices": (lambda x: x[[1, 0]], [TO_DEVICE]),
    "indices from the CPU": (lambda x: x[torch.tensor([1, 0])], [TO_DEVICE]),
    "cpu": (lambda x: x.cpu(), [TO_CPU]),
    "item": (lambda x: x.sum().item(), [TO_CPU]),
    "bool": (lambda x: bool(x.any()), [TO_CPU]),
    "tolist": (lambda x: x.tolist(), [TO_CPU]),
    "a mask": (lambda x: x[x > 2], [TO_CPU]),
    "nonzero": (lambda x: x.nonzero(), [TO_CPU]),
    "there and back": (lambda x: x.cpu().to(x.device), [TO_CPU, TO_DEVICE]),
    "arithmetic": (lambda x: (x @ x.T * torch.tensor(2.0)).softmax(-1).where(x[:, :2] > 0, 0).double(), []),
    "making a tensor": (lambda x: torch.arange(3, device=x.device) + x.new_ones(3), []),
}


@pytest.mark.parametrize("name", COSTS)
def test_it_counts_transfers_each_way(name):
    (action, expected), x = COSTS[name], VALUES.to(stand_in.NAME)
    with stand_in.counting() as transfers:
        action(x)
    assert [transfer.direction for transfer in transfers.elements()] == expected


def test_a_transfer_names_the_line_that_caused_it():
    model = tlc.attn_only(0, d_vocab=9, d_model=4, device=stand_in.NAME)
    with stand_in.counting() as transfers:
        tlc.repeated_tokens(model, length=3)
    assert any(transfer.place.startswith("passes/probes.py:") for transfer in transfers)
