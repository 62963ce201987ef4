"""One forward pass of the user's model while edges are cut or patterns frozen.

It adds hooks of its own, each of which fires once. Those that note what a source wrote come after the user's hooks,
and those that apply a reader's summed changes come before them. For heads they act at `hook_q`, `hook_k`, `hook_v`
and `hook_z`, since an edit to a pattern or to a head's input is silently lost on some bridges.

The changes are worked out from the weights. So before each is applied, the model's own activation is checked to be
what the weights give.
"""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tl_circuits.core.arithmetic import despite_interrupts, products_are_reduced, without_autocast
from tl_circuits.core.graph import Mlp, Reader
from tl_circuits.core.heads import Head
from tl_circuits.model.checks import Gap, output_gap, projection_gap, rounding_of, vector_gap
from tl_circuits.model.hooks import EMBED, Place, attach, call_all, hook_name, in_this_thread
from tl_circuits.model.library import Model
from tl_circuits.model.parts.attention import Pattern, PerHead, for_every_head
from tl_circuits.model.parts.norms import Norm, Stream
from tl_circuits.model.view import View
from tl_circuits.passes.changes import Change
from tl_circuits.passes.ledger import Ledger
from tl_circuits.passes.pass_checks import check_in_pass
from tl_circuits.passes.replacements import EMBEDDING, Site
from tl_circuits.passes.shared_heads import HeadActivations, corrected_z, visible_sources

_CAUSE = (
    "A hook that edits that reader's own norm or input is the usual cause, or else dropout (call model.eval()) "
    "or a change to the model since the ablation was made."
)


class _Passes(threading.local):
    def __init__(self) -> None:
        self.under_way: dict[int, ForwardPass] = {}  # By the id of the model.


_PASSES = _Passes()


class ForwardPass:
    """One forward pass of one model in one thread, from the first change that joins it to the last reader."""

    def __init__(self, model: Model) -> None:
        self.view = view = View(model, differentiable=True)
        # In half precision a layer that has been read is a float32 copy, so few are kept.
        self.attention = lru_cache(maxsize=2 if view.is_half else None)(view.attention)
        self.ledger = Ledger(self.attention)
        self.members: list[object] = []  # The ablations that have joined.
        self._frozen_patterns: list[Pattern] = []
        self._points = model.hook_dict
        self._waiting: dict[object, Callable[[], None]] = {}  # For each hook yet to fire, what removes it.
        self._seen: dict[str, Any] = {}
        self._shifts: dict[int, dict[str, PerHead]] = {}  # Of the latest layer only.
        self._rounding = rounding_of(torch.float16 if products_are_reduced() else view.raw_W_E.dtype)
        # If this pass is cut short, the start of the next one clears it away.
        clear = in_this_thread(lambda *_: self.close())
        self._stop_watching = self._points[EMBED].register_forward_pre_hook(clear).remove

    def close(self) -> None:
        removers = [*self._waiting.values(), self._stop_watching]
        despite_interrupts(partial(call_all, removers))
        self._waiting.clear()
        _PASSES.under_way.pop(id(self.view.model), None)

    def once(self, place: Place, action: Callable[[Tensor], Tensor | None], *, first: bool, key: object = None) -> None:
        """Adds a hook that fires once, `first` or last at its place. Asking twice with one `key` adds only one."""
        key = place, first, key

        def fire(activation: Tensor, hook: Any) -> Tensor | None:
            self._remove(key)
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

    def _remove(self, key: object) -> None:
        remover = self._waiting.pop(key)
        remover()

    def _watch(self, name: str) -> None:
        """Note an activation as the user's hooks leave it."""
        self.once(name, lambda activation: self._seen.update({name: activation.clone()}), first=False)

    def _check(self, gap: Gap) -> None:
        check_in_pass(gap, _CAUSE)

    # Joining.

    def join(self, changes: Sequence[Change]) -> None:
        self.ledger.add(changes)
        for site in {site for change in changes for site in change.sites}:
            self.once(site.hook, partial(self._note_source, site), first=False, key="source")
            if site.holds_heads:
                self.once(hook_name("attn_out", site.layer), partial(self._check_source, site), first=True)
        for reader in {reader for change in changes for reader in change.readers or ()}:
            if isinstance(reader.node, Head):
                self._join_head(reader.node.layer, str(reader.kind))
            else:
                self._join_whole_input(reader)

    def take_embedding(self, stream: Stream) -> None:
        """Notes the first stream now, for a pass that skips `hook_embed`, as `HookedTransformer.generate` does.

        It is too late to add a hook that comes last on this stream. So layer 0's values must show instead that no
        later hook changed it.
        """
        too_late = [key for key in self._waiting if isinstance(key, tuple) and key[0] == EMBEDDING.hook]
        for key in too_late:
            self._remove(key)
        self.ledger.written[EMBEDDING] = self._seen[EMBEDDING.hook] = self.view.take(stream).clone()
        self.once(hook_name("v", 0), self._check_embedding, first=True, key="embedding")

    def _check_embedding(self, values: Tensor) -> None:
        seen = {EMBEDDING.hook: self.ledger.written[EMBEDDING], hook_name("v", 0): values}
        self._check(projection_gap(0, self.attention(0), "V", seen, self._rounding))

    def freeze(self, patterns: list[Pattern]) -> None:
        self._frozen_patterns = patterns
        for layer in range(len(patterns)):
            self._watch(hook_name("v", layer))
            self.once(hook_name("z", layer), partial(self._edit_z, layer), first=True)

    def _is_shared(self, kind: str) -> bool:
        """Whether several heads read one tensor of this kind, so that it can't be edited for just one of them."""
        return kind != "Q" and self.view.has_grouped_queries

    def _join_head(self, layer: int, kind: str) -> None:
        self._watch(hook_name("resid_pre", layer))
        if not self._is_shared(kind):
            self.once(hook_name(kind.lower(), layer), partial(self._edit_projection, layer, kind), first=True)
            return
        for activation in "qkv":
            self._watch(hook_name(activation, layer))
        self.once(hook_name("z", layer), partial(self._edit_z, layer), first=True)
        if ("mask", layer) not in self._waiting:
            note = in_this_thread(partial(self._note_mask, layer))
            handle = self.view.model.blocks[layer].attn.register_forward_pre_hook(note, with_kwargs=True)
            self._waiting["mask", layer] = handle.remove

    def _join_whole_input(self, reader: Reader) -> None:
        """For an MLP or the logits, which have only one input."""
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
        self._remove(("mask", layer))
        self._seen[f"mask {layer}"] = kwargs.get("attention_mask")

    # Readers.

    def _edit_whole_input(self, reader: Reader, norm: Norm, stream_name: str, normed: Stream) -> Stream:
        stream = self._seen[stream_name]
        self._check(vector_gap(f"the input of {reader}", norm(stream), normed, self._rounding))
        return normed + self.ledger.normed_shift(reader, norm, stream)

    def _check_projection(self, layer: int, kind: str, stream: Stream, projected: PerHead) -> None:
        attention = self.attention(layer)
        if attention.shortformer is not None and kind != "V":
            return  # These queries and keys hold positions too, which the user's padding may have moved.
        heads, projection = self.ledger.heads_reached(layer, kind), attention.projection(kind)
        normed = attention.norm(stream)
        ours = torch.stack([normed @ projection.of(head) + projection.raw_bias[head] for head in heads], 2)
        theirs = torch.stack([projected[:, head] for head in heads], 2)
        self._check(vector_gap(f"the {kind} input of layer {layer}", ours, theirs, self._rounding))

    def _shift(self, layer: int, kind: str, projected: PerHead) -> PerHead:
        """What to add to these queries, keys or values."""
        stream = self._seen[hook_name("resid_pre", layer)]
        self._check_projection(layer, kind, stream, projected)
        if layer not in self._shifts:
            self._shifts = {layer: self.ledger.head_shifts(layer, stream)}
        return self._shifts[layer][kind]

    def _edit_projection(self, layer: int, kind: str, projected: Tensor) -> Tensor:
        """The model's layout is [batch, seq, head, d_head], and ours has the head before the position."""
        return projected + self._shift(layer, kind, projected.transpose(1, 2)).transpose(1, 2)

    def _edit_z(self, layer: int, z: Tensor) -> Tensor:
        """Patterns can't be edited in every model, nor shared keys and values for one head. So `z` is made again."""
        z = z.transpose(1, 2)

        def take(kind: str) -> PerHead:
            seen = self._seen.pop(hook_name(kind.lower(), layer)).transpose(1, 2)
            return for_every_head(seen, z.shape[1], dim=1)

        def changed(kind: str, projected: PerHead) -> PerHead:
            if self._is_shared(kind) and self.ledger.heads_reached(layer, kind):
                return projected + self._shift(layer, kind, projected)
            return projected  # Any change has been made at its own hook.

        values = take("V")
        if self._frozen_patterns:
            new_z = self._frozen_patterns[layer].to(values) @ changed("V", values)
        else:
            real = HeadActivations(take("Q"), take("K"), values, z)
            visible = visible_sources(self._seen[f"mask {layer}"], real.queries)
            new_keys, new_values = changed("K", real.keys), changed("V", values)
            new_z = corrected_z(layer, self.attention(layer), real, new_keys, new_values, visible, self._rounding)
        return new_z.transpose(1, 2)


def pass_of(model: Model) -> ForwardPass:
    """The pass that is under way in this thread, begun now if need be."""
    if id(model) not in _PASSES.under_way:
        _PASSES.under_way[id(model)] = ForwardPass(model)
    return _PASSES.under_way[id(model)]


def end_pass(model: Model) -> None:
    """Clear away a pass that was cut short."""
    if under_way := _PASSES.under_way.get(id(model)):
        under_way.close()
