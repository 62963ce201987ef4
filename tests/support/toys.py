"""Toy tasks, as a user would write them."""

import torch

import tl_circuits as tlc

START, SEPARATOR = 10, 11
ANSWERS = list(range(6, 11))  # The positions that predict the sorted digits.
SMALL = {"d_model": 32, "n_heads": 2, "d_head": 16, "device": "cpu"}


def sorting(batch_size, generator):
    """The start token, five digits, a separator, and the digits in order."""
    digits = torch.randint(10, (batch_size, 5), generator=generator)
    start, separator = (torch.full((batch_size, 1), token) for token in (START, SEPARATOR))
    return torch.cat([start, digits, separator, digits.sort(1).values], 1)


def recall(batch_size, generator):
    """The start token 32, eight of 16 keys with a random value after each, and then one of the pairs again."""
    keys = torch.rand(batch_size, 16, generator=generator).argsort(1)[:, :8]
    values = torch.randint(16, 32, (batch_size, 8), generator=generator)
    asked = torch.randint(8, (batch_size, 1), generator=generator)
    pairs = torch.stack([keys, values], 2).flatten(1)
    return torch.cat([torch.full((batch_size, 1), 32), pairs, keys.gather(1, asked), values.gather(1, asked)], 1)


def draw(task, count, seed=99):
    return task(count, torch.Generator().manual_seed(seed))


def sorter(n_layers=1, **options):
    return tlc.attn_only(n_layers, **SMALL | {"d_vocab": 12, "n_ctx": 12, "start_token": START} | options)


def accuracy(model, rows, positions):
    with torch.no_grad():
        is_right = model(rows[:, :-1]).argmax(-1) == rows[:, 1:]
    return is_right[:, positions].float().mean().item()


def losses(model, rows, positions):
    with torch.no_grad():
        log_p = model(rows[:, :-1])[:, positions].log_softmax(-1)
    return -log_p.gather(-1, rows[:, 1:][:, positions, None])[..., 0]
