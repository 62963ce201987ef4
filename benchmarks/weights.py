"""Weight analyses on GPT-2 small, beside TransformerLens 4. Each peer's answer is checked against ours."""

from argparse import Namespace
from functools import cache
from typing import Any

import torch
from harness import compared, main, measure, race
from torch import Tensor
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

import tl_circuits as tlc
from tl_circuits.core.topk import _tile
from tl_circuits.host.frequencies import frequencies
from tl_circuits.host.view import View

HEAD = (11, 3)


@cache
def _gpt2(device: str, random_weights: bool) -> Any:
    if random_weights:
        shape = {"n_layers": 12, "n_heads": 12, "d_head": 64, "d_model": 768, "n_ctx": 1024, "d_vocab": 50257}
        config = TransformerBridgeConfig(**shape, act_fn="gelu_new", seed=0)
        model = TransformerBridge.boot_native(config, device=device)
    else:
        model = tlc.load("gpt2", device=device)
    model.enable_compatibility_mode(disable_warnings=True)  # The peers don't fold for themselves.
    tlc.virtual_weights(model, "L0H0", "L1H0", "K")  # The first reading checks the model once.
    return model


def gpt2(options: Namespace) -> Any:
    return _gpt2(options.device, options.random_weights)


def bare_product(rows: Tensor, columns: Tensor) -> None:
    """Every entry, a cache-sized tile at a time, with nothing done to it."""
    row_step, column_step = _tile(rows.device)
    scratch, pieces = rows.new_empty(row_step * column_step), columns.split(column_step)
    outs = {n: [scratch[: len(p) * n].view(len(p), n) for p in pieces] for n in set(map(len, rows.split(row_step)))}
    for part in rows.split(row_step):
        across = part.T.contiguous()
        for piece, out in zip(pieces, outs[len(part)], strict=True):
            torch.mm(piece, across, out=out)


def composition(options: Namespace) -> dict[str, Any]:
    """The bare products are those of comparing each pair of layers directly."""
    model, square = gpt2(options), torch.randn(768, 768, device=options.device)
    ours, peer, bare = race(
        lambda: tlc.composition(model, "K"),
        lambda: model.all_composition_scores("K").scores,
        lambda: [(square @ square.T).shape for _ in range(66)],
        device=options.device,
    )
    torch.testing.assert_close((ours.value.tensor + ours.value.baseline).nan_to_num(), peer.value, atol=1e-4, rtol=0)
    return compared(ours, peer, bare)


def eigenvalues(options: Namespace) -> dict[str, Any]:
    model = gpt2(options)
    ours, peer, bare = race(
        lambda: tlc.ov_eigenvalues(model, embedding="plain"),
        lambda: (model.W_E @ model.OV @ model.W_U).eigenvalues,
        lambda: model.W_U @ model.W_E,
        device=options.device,
    )
    positivity = peer.value.sum(-1).real / peer.value.abs().sum(-1)
    torch.testing.assert_close(ours.value.positivity.tensor, positivity, atol=1e-3, rtol=0)
    return compared(ours, peer, bare)


def top_entries(options: Namespace) -> dict[str, Any]:
    circuit = tlc.ov_circuit(gpt2(options), HEAD, embedding="plain")
    ours, peer, bare = race(
        lambda: tlc.top_entries(circuit, 10),
        lambda: circuit.AB.topk(10),
        lambda: bare_product(circuit.A, circuit.B.T.contiguous()),
        device=options.device,
    )
    torch.testing.assert_close(ours.value[0], peer.value.values, atol=1e-4, rtol=1e-4)
    return compared(ours, peer, bare)


def _best_sources(options: Namespace, layer: int, index: int) -> dict[str, Any]:
    model = gpt2(options)

    def dense() -> list[int]:
        """Both tables whole, one after the other, and the same ranking."""
        view = View(model)
        p, attention = frequencies(view).p, model.blocks[layer].attn
        known = (p > 0).nonzero()[:, 0]
        X = model.W_E / (model.W_E.square().mean(1, keepdim=True) + model.cfg.eps).sqrt()
        queries = (X[known] @ attention.W_Q[index] + attention.b_Q[index]) / 8
        keys = (X[known] - X[view.vocabulary.start]) @ attention.W_K[index]
        qk = (keys @ queries.T).amax(1)
        ov = (X[known] @ attention.W_V[index] @ (attention.W_O[index] @ model.W_U)[:, known]).amax(1)
        return known[(qk.clamp(min=0) * ov.clamp(min=0) * p[known] ** 0.1).topk(10).indices].tolist()

    ours, peer = race(
        lambda: tlc.skip_trigrams(model, (layer, index), embedding="normed"), dense, device=options.device
    )
    assert list(ours.value.df["source_id"].unique()) == peer.value
    return compared(ours, peer)


def skip_trigrams(options: Namespace) -> dict[str, Any]:
    """How many sources can be ruled out depends on the head."""
    return {f"L{layer}H{index}": _best_sources(options, layer, index) for layer, index in (HEAD, (5, 1))}


def large_vocabulary(options: Namespace) -> dict[str, Any]:
    """Memory on a 50,257-token vocabulary, whose square would take 10 GB."""
    model = tlc.attn_only(2, preset="paper", n_ctx=128, device=options.device)
    zipf = torch.multinomial(1 / torch.arange(1.0, 50258), 200_000, replacement=True)
    zipf[3::4] = zipf[2::4] % 7 + zipf[0::4] % 3  # Some skip-trigrams to find.
    tlc.virtual_weights(model, "L0H0", "L1H0", "K")
    calls = {
        "bigrams": lambda: tlc.bigrams(model, corpus=zipf[:20_000]),
        "skip_trigrams": lambda: tlc.skip_trigrams(model, "L0H0"),
        "skip_trigram_bugs": lambda: tlc.skip_trigram_bugs(
            model, zipf, heads="L0H0", sources=range(9), k=200, max_tokens=4096
        ),
        "table_fidelity": lambda: tlc.table_fidelity(model, zipf[:4096].view(-1, 128)),
        "copying_scores": lambda: tlc.copying_scores(model, ["L0H0", "L1H1"], max_sources=256),
        "summed copying_scores": lambda: tlc.copying_scores(model, summed=True, max_sources=128),
        "ov_eigenvectors": lambda: tlc.ov_eigenvectors(model, "L0H0"),
        "position_preferences": lambda: tlc.position_preferences(model),
        "virtual_weights": lambda: tlc.virtual_weights(model, "embedding", "unembedding").shape,
        "residual_subspaces": lambda: tlc.residual_subspaces(model),
    }
    return {name: measure(call, options.device) for name, call in calls.items()}


def seven_billion(options: Namespace) -> dict[str, Any]:
    """The attention of a 7B model, 32 heads a layer at width 4,096, in bfloat16."""
    shape = {"preset": "paper-large", "n_ctx": 16, "d_vocab": 32_000, "dtype": torch.bfloat16}
    model = tlc.attn_only(options.layers, **shape, device=options.device)
    return {
        "layers": options.layers,
        "composition": measure(lambda: tlc.composition(model, "K"), options.device),
        "ov_eigenvalues": measure(lambda: tlc.ov_eigenvalues(model), options.device),
    }


if __name__ == "__main__":
    cases = composition, eigenvalues, top_entries, skip_trigrams, large_vocabulary, seven_billion
    main({case.__name__: case for case in cases}, __doc__)
