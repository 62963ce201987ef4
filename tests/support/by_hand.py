"""Interventions made by hand on a plain Hugging Face model, with PyTorch's hooks and whole passes."""

from contextlib import ExitStack

import torch
from families import plain

_LAYERS = ("transformer.h", "gpt_neox.layers", "model.decoder.layers", "model.layers")
_ATTENTION = ("attn.attention", "attn", "attention", "self_attn")
_OUTPUT = ("c_proj", "out_proj", "o_proj", "dense")
_FUSED = ("c_attn", "query_key_value", "qkv_proj")
_MLP_OUTPUT = ("post_feedforward_layernorm", "mlp", "fc2")
_MLP_NORM = ("pre_feedforward_layernorm", "ln_2", "post_attention_layernorm", "final_layer_norm")
_FIRST_NORM = ("ln_1", "input_layernorm", "self_attn_layer_norm")
_FINAL_NORM = (
    "transformer.ln_f",
    "gpt_neox.final_layer_norm",
    "model.decoder.final_layer_norm",
    "model.final_layernorm",
    "model.norm",
)
N_HEADS = 4


def find(module, *names):
    parts = dict(module.named_modules())
    return next((parts[name] for name in names if name in parts), None)


class ByHand:
    """A node is "embed", a name such as "MLP1", or a head as (layer, index)."""

    def __init__(self, family):
        self.model = plain(family)
        self.layers = find(self.model, *_LAYERS)

    def run(self, tokens, edits=None, watch=()):
        """Places are (module, "in" or "out"). Gives the log-probabilities, and what passed each watched place."""
        seen = {}

        def handle(place, x):
            edit = (edits or {}).get(place)
            shaped = x.reshape(*tokens.shape, -1)
            seen[place] = shaped if edit is None else edit(shaped.clone())
            return seen[place].reshape(x.shape)

        with ExitStack() as stack:
            for place in {*watch, *(edits or {})}:
                module, side = place
                if side == "in":
                    hook = module.register_forward_pre_hook(lambda _, a, p=place: (handle(p, a[0]), *a[1:]))
                else:
                    hook = module.register_forward_hook(lambda _, a, out, p=place: handle(p, out))
                stack.callback(hook.remove)
            logits = self.model(tokens).logits
        return logits.log_softmax(-1), *(seen[place] for place in watch)

    def attention(self, layer):
        return find(self.layers[layer], *_ATTENTION)

    def z(self, layer):
        return find(self.attention(layer), *_OUTPUT), "in"

    def written(self, node):
        """Where the node's layer of heads, or its MLP, adds to the stream."""
        if node == "embed":
            return self.layers[0], "in"
        if isinstance(node, str):
            return find(self.layers[int(node[3:])], *_MLP_OUTPUT), "out"
        has_output_norm = find(self.layers[node[0]], "post_feedforward_layernorm") is not None
        return (self.layers[node[0]].post_attention_layernorm if has_output_norm else self.z(node[0])[0]), "out"

    @staticmethod
    def _spliced(head, other):
        def splice(z):
            z.unflatten(-1, (N_HEADS, -1))[:, :, head] = other.unflatten(-1, (N_HEADS, -1))[:, :, head]
            return z

        return splice

    def resampling(self, node, other):
        """An edit that makes this node write what it writes on `other`."""
        place = self.written(node) if isinstance(node, str) else self.z(node[0])
        value = self.run(other, watch=[place])[1]
        return {place: (lambda _: value) if isinstance(node, str) else self._spliced(node[1], value)}

    def patched(self, tokens, other, node):
        return self.run(tokens, self.resampling(node, other))[0]

    def _seen_through(self, norm, tokens, shift, freeze_scale):
        """This norm's output when `shift` is added to its input."""
        stream = self.run(tokens, watch=[(norm, "in")])[1]
        normed = norm(stream + shift)
        if not freeze_scale:
            return normed
        bias = norm(torch.zeros_like(stream))
        centres = isinstance(norm, torch.nn.LayerNorm)
        eps = getattr(norm, "eps", None) or norm.variance_epsilon
        before, after = (
            ((x - centres * x.mean(-1, keepdim=True)).square().mean(-1, keepdim=True) + eps).sqrt()
            for x in (stream, stream + shift)
        )
        return (normed - bias) * after / before + bias

    def _projecting(self, layer, kind, normed):
        """An edit that gives every head's queries, keys or values this input."""
        attention = self.attention(layer)
        if (fused := find(attention, *_FUSED)) is None:
            return {(find(attention, f"{kind.lower()}_proj"), "in"): lambda _: normed}
        changed = fused(normed)
        columns, width = torch.arange(changed.shape[-1]), self.model.config.hidden_size
        if self.model.config.model_type == "gpt_neox":
            kinds = columns // (width // N_HEADS) % 3
        else:
            kinds = (columns >= width).long() + (columns >= (width + len(columns)) // 2)
        return {(fused, "out"): lambda real: changed.where(kinds == "QKV".index(kind), real)}

    def edge_patched(self, tokens, other, source, target, kind=None, *, freeze_scale=False):
        """The log-probabilities when only `target` sees what `source` writes on `other`."""
        place = self.written(source)
        shift = self.run(tokens, self.resampling(source, other), [place])[1] - self.run(tokens, watch=[place])[1]
        if target == "logits":
            normed = self._seen_through(find(self.model, *_FINAL_NORM), tokens, shift, freeze_scale)
            return self.run(tokens, {(self.model.get_output_embeddings(), "in"): lambda _: normed})[0]
        if isinstance(target, str):
            block = self.layers[int(target[3:])]
            normed = self._seen_through(find(block, *_MLP_NORM, *_FIRST_NORM), tokens, shift, freeze_scale)
            return self.run(tokens, {(find(block, "mlp", "fc1"), "in"): lambda _: normed})[0]
        layer, head = target
        normed = self._seen_through(find(self.layers[layer], *_FIRST_NORM), tokens, shift, freeze_scale)
        z = self.run(tokens, self._projecting(layer, kind, normed), [self.z(layer)])[1]
        return self.run(tokens, {self.z(layer): self._spliced(head, z)})[0]
