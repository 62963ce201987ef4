"""The benchmarks that `gpu.py` runs, on random weights. Each prints its row as it ends, in case time runs out."""

import json
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import compared, race, ratio
from torch import Tensor
from transformer_lens import patching
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools import training

import tl_circuits as tlc

Row = dict[str, Any]

SHAPES = {
    "full": {"n_layers": 12, "n_heads": 12, "d_head": 64, "d_model": 768, "n_ctx": 1024, "d_vocab": 50257},  # GPT-2's.
    "tiny": {"n_layers": 2, "n_heads": 2, "d_head": 4, "d_model": 12, "n_ctx": 16, "d_vocab": 40},
}
TRAINING_STEPS = {"full": 200, "tiny": 2}


class Cases:
    """Each peer's answer is checked against ours."""

    def __init__(self, device: str, size: str) -> None:
        self.device, self.size, shape = device, size, SHAPES[size]
        config = TransformerBridgeConfig(**shape, d_mlp=4 * shape["d_model"], act_fn="gelu_new", seed=0)
        self.model = TransformerBridge.boot_native(config, device=device).eval()
        self.model.enable_compatibility_mode(disable_warnings=True)  # The peers don't fold for themselves.
        self.heads = [(layer, head) for layer in range(shape["n_layers"]) for head in range(shape["n_heads"])]
        self.clean, self.corrupt = self._tokens(shape["d_vocab"], 2, 16, 15)
        self.race = partial(race, device=device)
        tlc.head_scores(self.model, "induction")  # The first reading checks the model once.

    def _tokens(self, d_vocab: int, *shape: int) -> Tensor:
        return torch.randint(1, d_vocab, shape, generator=torch.Generator().manual_seed(0)).to(self.device)

    def _attention_only(self) -> tlc.Model:
        """The default two-layer model, unless the size is tiny."""
        return tlc.attn_only(**(SHAPES["tiny"] if self.size == "tiny" else {}), device=self.device)

    def _alone(self, call: Callable[[], Any]) -> Row:
        return {"ours": self.race(call)[0]}

    def _beside_a_forward_pass(self, call: Callable[[], Any], model: tlc.Model, tokens: Tensor) -> Row:
        ours, forward = self.race(call, lambda: model(tokens, return_type="loss"))
        return {"ours": ours, "note": f"{ratio(ours, forward)} a forward pass, on {tokens.numel():,} tokens"}

    def composition(self) -> Row:
        model = self.model
        ours, peer = self.race(lambda: tlc.composition(model, "K"), lambda: model.all_composition_scores("K").scores)
        _agree((ours.value.tensor + ours.value.baseline).nan_to_num(), peer.value)
        return compared(ours, peer) | {"note": "beside `all_composition_scores`"}

    def ov_eigenvalues(self) -> Row:
        return self._alone(lambda: tlc.ov_eigenvalues(self.model))

    def plain_ov_eigenvalues(self) -> Row:
        model = self.model
        ours, peer = self.race(
            lambda: tlc.ov_eigenvalues(model, embedding="plain"), lambda: (model.W_E @ model.OV @ model.W_U).eigenvalues
        )
        _agree(ours.value.positivity.tensor, peer.value.sum(-1).real / peer.value.abs().sum(-1))
        return compared(ours, peer) | {"note": "beside `(W_E @ OV @ W_U).eigenvalues`"}

    def top_entries(self) -> Row:
        circuit = tlc.ov_circuit(self.model, self.heads[-1])
        ours, peer = self.race(lambda: tlc.top_entries(circuit, 10)[0], lambda: circuit.AB.topk(10).values)
        _agree(ours.value, peer.value)
        return compared(ours, peer) | {"note": "beside `.AB.topk`"}

    def skip_trigrams(self) -> Row:
        return self._alone(lambda: tlc.skip_trigrams(self.model, self.heads[-1]))

    def patch(self) -> Row:
        model, clean, corrupt = self.model, self.clean, self.corrupt

        def theirs() -> Tensor:
            cache = model.run_with_cache(corrupt)[1]
            return patching.get_act_patch_attn_head_out_all_pos(
                model, clean, cache, lambda logits: (logits[:, -1, 7] - logits[:, -1, 8]).mean()
            )

        ours, peer = self.race(lambda: tlc.patch(model, clean, corrupt, target=7, versus=8, nodes=self.heads), theirs)
        _agree(ours.value.clean - ours.value.tensor, peer.value.flatten())
        return compared(ours, peer) | {"note": "beside `get_act_patch_attn_head_out_all_pos`, on 16 pairs"}

    def trace(self) -> Row:
        call = partial(tlc.trace, self.model, self.clean, self.corrupt, target=7, versus=8)
        return self._beside_a_forward_pass(call, self.model, self.clean)

    def ablation_sweep(self) -> Row:
        call = partial(tlc.ablation_sweep, self.model)
        return self._beside_a_forward_pass(call, self.model, tlc.repeated_tokens(self.model))

    def term_importance(self) -> Row:
        model = self._attention_only()
        tokens = self._tokens(model.cfg.d_vocab, 4 * model.cfg.n_ctx, model.cfg.n_ctx)
        return self._beside_a_forward_pass(partial(tlc.term_importance, model, tokens), model, tokens)

    def train(self) -> Row:
        steps, config = TRAINING_STEPS[self.size], self._attention_only().cfg
        rows = self._tokens(config.d_vocab, 16 * steps, config.n_ctx).cpu()
        settings = training.TrainConfig(num_epochs=1, batch_size=16, device=self.device, print_every=None)

        @torch.enable_grad()
        def theirs() -> None:
            training.train(self._attention_only(), settings, [{"tokens": row} for row in rows])

        ours = partial(tlc.train, corpus=rows.flatten(), steps=steps, batch_size=16)
        row = compared(*self.race(lambda: ours(self._attention_only()), theirs))
        return row | {"note": f"beside TransformerLens's trainer, for {steps} steps"}


NAMES = [name for name in vars(Cases) if not name.startswith("_")]


def _agree(ours: Tensor, peers: Tensor) -> None:
    torch.testing.assert_close(ours.cpu(), peers.cpu(), atol=1e-3, rtol=1e-3)


def main(device: str, size: str) -> int:
    cases, n_failed = Cases(device, size), 0
    for name in NAMES:
        try:
            row = getattr(cases, name)()
        except Exception as error:  # A peer that does not fit on this GPU must not cost the other rows.
            traceback.print_exc()
            row = {"note": f"failed: {traceback.format_exception_only(error)[0].splitlines()[0][:200]}"}
            n_failed += 1
        print("\n" + json.dumps({"call": f"`{name}`"} | row, default=str), flush=True)
    print(f"{len(NAMES) - n_failed} of {len(NAMES)} ran")
    return 1 if n_failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
