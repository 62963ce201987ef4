"""One forward pass of the user's model while edges are cut or patterns frozen.

It adds hooks of its own, each of which fires once: last where it notes what was written, and first where it applies a
reader's summed changes. For heads they act at `hook_q`, `hook_k`, `hook_v` and `hook_z`, since an edit to a pattern or
to a head's input is silently lost on some bridges.
"""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tl_circuits.core.arithmetic import despite_interrupts, products_are_reduced, without_autocast
from tl_circuits.core.attention import Pattern, PerHead, for_every_head
from tl_circuits.core.graph import Mlp, Reader
from tl_circuits.core.heads import Head
from tl_circuits.core.norms import Norm, Stream
from tl_circuits.host.checks import Gap, output_gap, projection_gap, refuse_unless_close, rounding_of, vector_gap
from tl_circuits.host.hooks import EMBED, Place, attach, call_all, hook_name, in_this_thread
from tl_circuits.host.view import View
from tl_circuits.interventions.changes import Change, Ledger
from tl_circuits.interventions.replacements import EMBEDDING, Site
from tl_circuits.interventions.shared_heads import corrected_z, visible_sources

_CAUSE = (
    "A hook that edits that reader's own norm or input is the usual cause, or else dropout (call model.eval()) "
    "or a change to the model since the ablation was made."
)


class _UnderWay(threading.local):
    def __init__(self) -> None:
        self.under_way: dict[int, ForwardPass] = {}


_PASSES = _UnderWay()


class ForwardPass:
    """One forward pass of one model in one thread, from the first change that joins it to the last reader."""

    def __init__(self, model: Any) -> None:
        self.view = view = View(model, differentiable=True)
        # In half precision a layer that has been read is a float32 copy, so few are kept.
        self.attention = lru_cache(maxsize=2 if view.is_half else None)(view.attention)
        self.ledger, self.frozen = Ledger(self.attention), list[Pattern]()
        self._points, self._waiting = model.hook_dict, dict[object, Callable[[], None]]()
        self.members: list[object] = []  # The ablations that have joined.
        self._seen: dict[str, Any] = {}
        self._shifts: dict[int, dict[str, PerHead]] = {}
        self._rounding = rounding_of(torch.float16 if products_are_reduced() else view.raw_W_E.dtype)
        # If this pass is cut short, the start of the next one clears it away.
        clear = in_this_thread(lambda *_: self.close())
        self._stop_watching = self._points[EMBED].register_forward_pre_hook(clear).remove

    def close(self) -> None:
        despite_interrupts(partial(call_all, [*self._waiting.values(), self._stop_watching]))
        self._waiting.clear()
        _PASSES.under_way.pop(id(self.view.model), None)

    def once(self, place: Place, action: Callable[[Tensor], Tensor | None], *, first: bool, key: object = None) -> None:
        key = place, first, key

        def fire(activation: Tensor, hook: Any) -> Tensor | None:
            self._waiting.pop(key)()
            self._rounding = max(self._rounding, rounding_of(activation.dtype))  # Autocast may have narrowed it.
            try:
                with without_autocast():
                    edited = action(self.view.take(activation))
            except BaseException:
                self.close()
                raise
            if not self._waiting:
                self.close()
            return None if edited is None else edited.to(activation)

        if key not in self._waiting:
            self._waiting[key] = attach(self._points, place, in_this_thread(fire), first=first)

    def _watch(self, name: str) -> None:
        """Note an activation as the user's hooks leave it."""
        self.once(name, lambda activation: self._seen.update({name: activation.clone()}), first=False)

    def _check(self, *gaps: Gap) -> None:
        refuse_unless_close(gaps, "the edges can't be cut exactly", _CAUSE)

    # Joining.

    def join(self, changes: Sequence[Change]) -> None:
        self.ledger.add(changes)
        for site in {site for change in changes for site in change.sites}:
            self.once(site.hook, partial(self._note_source, site), first=False, key="source")
            if site.activation == "z":
                self.once(hook_name("attn_out", site.layer), partial(self._check_source, site), first=True)
        for reader in {reader for change in changes for reader in change.readers or ()}:
            if isinstance(reader.node, Head):
                self._join_head(reader.node.layer, str(reader.kind))
            else:
                self._join_whole_input(reader)

    def take_embedding(self, stream: Stream) -> None:
        """For a pass that skips `hook_embed`, as `HookedTransformer.generate` does. It is then too late to come last
        on the first stream, so layer 0's values must show that no later hook changed it."""
        for key in [key for key in self._waiting if isinstance(key, tuple) and key[0] == EMBEDDING.hook]:
            self._waiting.pop(key)()
        self.ledger.written[EMBEDDING] = self._seen[EMBEDDING.hook] = self.view.take(stream).clone()
        self.once(hook_name("v", 0), self._check_embedding, first=True, key="embedding")

    def _check_embedding(self, values: Tensor) -> None:
        seen = {EMBEDDING.hook: self.ledger.written[EMBEDDING], hook_name("v", 0): values}
        self._check(projection_gap(0, self.attention(0), "V", seen, self._rounding))

    def freeze(self, patterns: list[Pattern]) -> None:
        self.frozen = patterns
        for layer in range(len(patterns)):
            self._watch(hook_name("v", layer))
            self.once(hook_name("z", layer), partial(self._edit_z, layer), first=True)

    def _is_shared(self, kind: str) -> bool:
        return kind != "Q" and self.view.has_grouped_queries

    def _join_head(self, layer: int, kind: str) -> None:
        self._watch(hook_name("resid_pre", layer))
        if not self._is_shared(kind):
            self.once(hook_name(kind.lower(), layer), partial(self._edit_projection, layer, kind), first=True)
            return
        for activation in "qkv":
            self._watch(hook_name(activation, layer))
        self.once(hook_name("z", layer), partial(self._edit_z, layer), first=True)
        if (key := ("mask", layer)) not in self._waiting:
            note = in_this_thread(partial(self._note_mask, layer))
            handle = self.view.model.blocks[layer].attn.register_forward_pre_hook(note, with_kwargs=True)
            self._waiting[key] = handle.remove

    def _join_whole_input(self, reader: Reader) -> None:
        view, adapter = self.view, self.view.adapter
        if isinstance(reader.node, Mlp):
            layer = reader.node.layer
            stream = hook_name("resid_pre" if view.wiring.parallel else "resid_mid", layer)
            place, norm = adapter.mlp_input(layer), adapter.mlp_norm(layer)
        else:
            stream = hook_name("resid_post", view.heads.n_layers - 1)
            place, norm = adapter.unembedding_input(), view.final_norm
        self._watch(stream)
        self.once(place, partial(self._edit_whole_input, reader, norm, stream), first=True)

    # Sources.

    def _note_source(self, site: Site, activation: Tensor) -> None:
        self.ledger.written[site] = activation.clone()

    def _check_source(self, site: Site, output: Stream) -> None:
        """One position shows whether the heads write what their weights say."""
        z = self.ledger.written[site][:, -1:].transpose(1, 2)
        self._check(output_gap(site.layer, self.attention(site.layer), z, output[:, -1:], self._rounding))

    def _note_mask(self, layer: int, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._waiting.pop(("mask", layer))()
        self._seen[f"mask {layer}"] = kwargs.get("attention_mask")

    # Readers.

    def _edit_whole_input(self, reader: Reader, norm: Norm, stream_name: str, normed: Stream) -> Stream:
        stream = self._seen[stream_name]
        self._check(vector_gap(f"the input of {reader}", norm(stream), normed, self._rounding))
        return normed + self.ledger.normed_shift(reader, norm, stream)

    def _shift(self, layer: int, kind: str, theirs: PerHead) -> PerHead:
        """What to add to these queries, keys or values, once they prove to follow from the stream."""
        attention, stream = self.attention(layer), self._seen[hook_name("resid_pre", layer)]
        if attention.shortformer is None or kind == "V":  # Otherwise they hold positions, which padding moves.
            heads, projection = self.ledger.heads_reached(layer, kind), attention.projection(kind)
            normed = attention.norm(stream)
            ours = torch.stack([normed @ projection.of(head) + projection.raw_bias[head] for head in heads], 2)
            real = torch.stack([theirs[:, head] for head in heads], 2)
            self._check(vector_gap(f"the {kind} input of layer {layer}", ours, real, self._rounding))
        if layer not in self._shifts:
            self._shifts = {layer: self.ledger.head_shifts(layer, stream)}
        return self._shifts[layer][kind]

    def _edit_projection(self, layer: int, kind: str, projected: Tensor) -> Tensor:
        return projected + self._shift(layer, kind, projected.transpose(1, 2)).transpose(1, 2)

    def _edit_z(self, layer: int, z: Tensor) -> Tensor:
        """Patterns can't be edited everywhere, nor shared keys and values for one head. So `z` is made again."""

        def take(kind: str) -> PerHead:
            return for_every_head(self._seen.pop(hook_name(kind.lower(), layer)).transpose(1, 2), z.shape[2], dim=1)

        def shifted(kind: str, projected: PerHead) -> PerHead:
            if self._is_shared(kind) and self.ledger.heads_reached(layer, kind):
                return projected + self._shift(layer, kind, projected)
            return projected

        values = take("V")
        if self.frozen:
            return (self.frozen[layer].to(values) @ shifted("V", values)).transpose(1, 2)
        queries, keys = take("Q"), take("K")
        visible = visible_sources(self._seen[f"mask {layer}"], queries)
        changed = shifted("K", keys), shifted("V", values)
        real = queries, keys, values, z.transpose(1, 2)
        return corrected_z(layer, self.attention(layer), real, changed, visible, self._rounding).transpose(1, 2)


def pass_of(model: Any) -> ForwardPass:
    if id(model) not in _PASSES.under_way:
        _PASSES.under_way[id(model)] = ForwardPass(model)
    return _PASSES.under_way[id(model)]


def end_pass(model: Any) -> None:
    """Clear away a pass that was cut short."""
    if under_way := _PASSES.under_way.get(id(model)):
        under_way.close()
