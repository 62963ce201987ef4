"""Long prompts and large models, without a GPU.

Each large tensor of a pass is a product of two widths, counting the prompt's length as one. So a model and a prompt
that are 8 times narrower take a 64th of the memory, and that is counted. Tensors that shrink less are overcounted.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from circuits import SMOL
from counting import scale_card
from harness import main, measure, ratio
from shapes import GEMMA, LLAMA, LONG_PROMPTS, random_bridge, random_pairs
from torch.utils.flop_counter import FlopCounterMode

import tl_circuits as tlc

CARD_BYTES, NARROWER = 80e9, 8


def long_prompt(options: Namespace) -> dict[str, Any]:
    """SmolLM2 on 2,048 tokens, for real."""
    model = tlc.load(SMOL, device=options.device)
    clean, corrupt = random_pairs(model, 1, 2048)
    tlc.trace(model, clean[:, :4], corrupt[:, :4], target=7, n_paths=0)  # The first reading checks the model once.
    traced = measure(lambda: tlc.trace(model, clean, corrupt, target=7), options.device)
    forward = measure(lambda: model(clean).shape, options.device)
    return {"trace": traced, "forward": forward, "times a forward pass": ratio(traced, forward)}


def long_explanation(options: Namespace) -> dict[str, Any]:
    """Its edges at each position don't shrink with the width, so it too is measured for real, on 1,024 tokens."""
    model = tlc.load(SMOL, device=options.device)
    clean, corrupt = random_pairs(model, 1, 1024)
    return {"explain": measure(lambda: tlc.explain(model, clean[0], corrupt=corrupt[0], target=7), options.device)}


def _counted(name: str, call: Callable[..., Any]) -> str:
    model, smaller = random_bridge(name, "cpu", narrower=NARROWER), NARROWER**2
    clean, corrupt = random_pairs(model, 1, LONG_PROMPTS[name] // NARROWER)
    weights = smaller * sum(weight.nbytes for weight in set(model.parameters()))
    try:
        with scale_card(CARD_BYTES - weights, smaller) as card:
            call(model, clean, corrupt)
    except tlc.CircuitsError as error:
        return f"refused: {error}"
    return (
        f"{(weights + smaller * card.peak) / 1e9:.0f} GB with {weights / 1e9:.0f} of weights; {card.n_failures} retries"
    )


def _on_both(call: Callable[..., Any]) -> dict[str, Any]:
    return {f"{name}, {LONG_PROMPTS[name]:,} tokens": _counted(name, call) for name in (LLAMA, GEMMA)}


def trace_memory(options: Namespace) -> dict[str, Any]:
    return _on_both(partial(tlc.trace, target=7))


def expansion_memory(options: Namespace) -> dict[str, Any]:
    return _on_both(lambda model, clean, _: tlc.expand_logits(model, clean, target=7, position=-1))


def _operations(narrower: int) -> list[int]:
    """Of a plain pass, and of one in which only a few edges are kept."""
    model, counts = random_bridge(LLAMA, "cpu", narrower=narrower), []
    clean, corrupt = random_pairs(model, 1, 16)
    ablation = tlc.ablate_except(model, [("embed", "MLP3"), ("MLP3", "logits")], reference=corrupt)
    for hooks in ([], ablation.hooks):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model.run_with_hooks(clean, fwd_hooks=hooks)
        counts.append(counter.get_total_flops())
    return counts


def circuit_operations(options: Namespace) -> dict[str, Any]:
    """A pass's operations are a quadratic in the width, so three narrow models give those of the real one."""
    narrower = np.array([64, 32, 16])
    plain, cut = np.polyfit(1 / narrower, list(map(_operations, narrower.tolist())), 2).sum(0)
    return {"a plain pass of 16 tokens": f"{plain / 1e9:.0f} billion", "a circuit's pass": f"{cut / plain:.2f}x"}


if __name__ == "__main__":
    cases = long_prompt, long_explanation, trace_memory, expansion_memory, circuit_operations
    main({case.__name__: case for case in cases}, __doc__)
