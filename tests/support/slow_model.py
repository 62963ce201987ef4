"""A slow, plain forward pass in which every reader adds up its own sources, one edge at a time."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from models import attn_weight, gain_and_bias


class Cut(NamedTuple):
    """`readers` are (node, kind), or None for all. `values` has each source's `z` or output."""

    sources: list
    readers: list | None
    values: dict
    mask: torch.Tensor
    freeze_scale: bool = False


def graph_of(model):
    """The writers in order, and for each reader the writers before it."""
    writers, sources = ["embed"], {}
    for layer in range(model.cfg.n_layers):
        heads = [(layer, head) for head in range(model.cfg.n_heads)]
        sources |= {(head, kind): list(writers) for head in heads for kind in "QKV"}
        writers += heads
        if not model.cfg.attn_only:
            sources[f"MLP{layer}", None] = list(writers)
            writers.append(f"MLP{layer}")
    return writers, sources | {("logits", None): list(writers)}


class SlowModel:
    """For models with standard positions, serial blocks and ReLU MLPs."""

    def __init__(self, model):
        self.model, self.cfg = model, model.cfg
        self.sources = graph_of(model)[1]

    def _norm(self, module, x, sized_as):
        kind = self.cfg.normalization_type
        if kind is None:
            return x
        x, sized_as = (v - v.mean(-1, keepdim=True) * kind.startswith("LN") for v in (x, sized_as))
        gain, bias = gain_and_bias(getattr(module, "original_component", module))
        x = x / (sized_as.square().mean(-1, keepdim=True) + self.cfg.eps).sqrt()
        return x * (1 if gain is None else gain) + (0 if bias is None else bias)

    def _weight(self, head, name):
        weight = attn_weight(self.model, head[0], name)
        return weight[head[1] * len(weight) // self.cfg.n_heads]

    def _read(self, reader, norm):
        """This reader's own sum of its sources, through its norm. A cut may leave the norm's scale as it was."""

        def total(cuts):
            stream = self.biases
            for source in self.sources[reader]:
                seen = self.written[source]
                for cut in cuts:
                    if source in cut.sources and reader in (cut.readers or []):
                        seen = torch.where(cut.mask[..., None], cut.values[source], seen)
                stream = stream + (seen @ self._weight(source, "W_O") if isinstance(source, tuple) else seen)
            return stream

        return self._norm(norm, total(self.cuts), total([cut for cut in self.cuts if not cut.freeze_scale]))

    def _write(self, node, value):
        for cut in self.cuts:
            if cut.readers is None and node in cut.sources:
                value = torch.where(cut.mask[..., None], cut.values[node], value)
        self.written[node] = value

    def __call__(self, tokens, cuts=()):
        model, length = self.model, tokens.shape[1]
        self.cuts, self.written, self.biases = cuts, {}, 0
        self._write("embed", model.W_E[tokens] + model.pos_embed.W_pos[:length])
        for layer, block in enumerate(model.blocks):
            for head in ((layer, index) for index in range(self.cfg.n_heads)):
                q, k, v = (
                    self._read((head, kind), block.ln1) @ self._weight(head, f"W_{kind}")
                    + self._weight(head, f"b_{kind}")
                    for kind in "QKV"
                )
                scores = (q @ k.mT / math.sqrt(self.cfg.d_head)).masked_fill(
                    torch.ones(length, length).triu(1) > 0, -torch.inf
                )
                self._write(head, scores.softmax(-1) @ v)
            self.biases = self.biases + block.attn.b_O
            if not self.cfg.attn_only:
                x, mlp = self._read((f"MLP{layer}", None), block.ln2), block.mlp
                self._write(f"MLP{layer}", F.relu(x @ mlp.W_in + mlp.b_in) @ mlp.W_out + mlp.b_out)
        return self._read(("logits", None), getattr(model, "ln_final", None)) @ model.W_U + model.b_U
