"""Analyses of runs, corpus reading and training, each beside the plain way."""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from harness import compared, main, measure, race, ratio
from tasks import FULL_SIZE
from torch import Tensor
from weights import gpt2

import tl_circuits as tlc


def sweep(options: Namespace) -> dict[str, Any]:
    """Mean ablation of all 144 heads. With no input, only the second copy of the repeated tokens is scored."""
    model = gpt2(options)
    if FULL_SIZE:
        tokens, given, first_scored = tlc.repeated_tokens(model), None, 41
        label = "ablation_sweep(model): 8 rows of 81 tokens, scored on the second copy"
    else:
        tokens = given = tlc.repeated_tokens(model, batch=2, length=10)
        first_scored, label = 0, "ablation_sweep(model, tokens): 2 rows of 21 tokens, scored throughout"

    def loop() -> Tensor:
        cache = model.run_with_cache(tokens, names_filter=lambda name: name.endswith("hook_z"))[1]
        losses = torch.zeros(12, 12, device=options.device)
        for layer in range(12):
            for head in range(12):

                def ablate(z: Tensor, hook: Any, layer: int = layer, head: int = head) -> None:
                    z[:, 1:, head] = cache["z", layer][:, 1:, head].mean((0, 1))  # Every row has the same start.

                hooks = [(f"blocks.{layer}.attn.hook_z", ablate)]
                each = model.run_with_hooks(tokens, fwd_hooks=hooks, return_type="loss", loss_per_token=True)
                losses[layer, head] = each[:, first_scored:].mean()
        return losses

    ours, peer = race(lambda: tlc.ablation_sweep(model, given), loop, device=options.device)
    torch.testing.assert_close(ours.value.tensor + ours.value.conventions["unablated"], peer.value, atol=1e-3, rtol=0)
    return {"case": label} | compared(ours, peer)


def term_importance(options: Namespace) -> dict[str, Any]:
    model, rows = tlc.load("mini-2l", device=options.device), 64 if options.device == "cpu" else 512
    tokens = torch.randint(4096, (10 * rows, 128), device=options.device)
    small, large, *passes = race(
        lambda: tlc.term_importance(model, tokens[:rows]),
        lambda: tlc.term_importance(model, tokens),
        lambda: model(tokens[:rows], return_type="loss"),
        lambda: [model(part, return_type="loss") for part in tokens[:rows].split(8)],
        device=options.device,
    )
    forward = min(passes, key=lambda each: each.seconds)  # Whole, or a few rows at a time: whichever is quicker.
    return {
        "case": f"term_importance(model, tokens): mini-2l, {128 * rows:,} tokens",
        "ours": small,
        "times a forward pass": ratio(small, forward),
        "ten times the tokens": large,
        "times the time": ratio(large, small),
    }


def training(options: Namespace) -> dict[str, Any]:
    """The whole `train` call, measurements included, against TransformerLens's trainer, which is in float32."""
    from transformer_lens.tools.training import TrainConfig, train

    steps, corpus = 200, tlc.read_corpus(tokenizer="mini-2l")
    rows = [{"tokens": row} for row in corpus.tokens[: steps * 16 * 128].view(-1, 128)]
    config = TrainConfig(num_epochs=1, batch_size=16, device=options.device, print_every=None)

    def fresh() -> Any:
        return tlc.attn_only(2, device=options.device)

    ours, in_float32, peer = race(
        lambda: tlc.train(fresh(), corpus, steps=steps),
        lambda: tlc.train(fresh(), corpus, steps=steps, bfloat16=False),
        torch.enable_grad()(lambda: train(fresh(), config, rows)),
        device=options.device,
    )
    return compared(ours, peer) | {"with bfloat16=False": f"{in_float32}: {ratio(peer, in_float32)}"}


def corpus(options: Namespace) -> dict[str, Any]:
    tokenizer, text = tlc.load("mini-0l").tokenizer, Path(torch.nn.functional.__file__).read_text(encoding="utf-8")
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for copies in (20, 200):
            (path := Path(folder, "text.txt")).write_text(text * copies, encoding="utf-8")
            measured = measure(lambda path=path: tlc.read_corpus(path, tokenizer=tokenizer), "cpu")
            found[f"{len(measured.value):,} tokens"] = measured
    return found


if __name__ == "__main__":
    main({case.__name__: case for case in (sweep, term_importance, training, corpus)}, __doc__)
