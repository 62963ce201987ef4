"""QK and OV circuits, kept factored.

    QK circuit = X W_Q W_K^T X^T   [destination, source]
    OV circuit = X W_V W_O W_U     [source, out]

Through earlier heads, `X` becomes `X OV_a OV_b ...` on that side.
"""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.arithmetic import plain_arithmetic
from tl_circuits.core.devices import check_fits, working_dtype
from tl_circuits.core.errors import CircuitsError, check_choice, check_count
from tl_circuits.core.heads import HeadLike, HeadsLike
from tl_circuits.core.topk import top_k
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.library import factored
from tl_circuits.host.probe import Part
from tl_circuits.host.support import read, require
from tl_circuits.host.view import View
from tl_circuits.weights.bases import Basis, BasisName, through
from tl_circuits.weights.omissions import OF_LOGITS, OF_OV, OF_QK, left_out


def offset_convention(view: View, offset: int) -> dict[str, int]:
    check_count("offset", offset, minimum=0)
    if view.positions != "rotary" and offset:
        raise CircuitsError(f"offset= applies to rotary positions, and this model's are {view.positions}.")
    if offset:  # A check on a short input says nothing of the slow rotations.
        read(view.model, "qk", length=offset + 1)
    return {"offset": offset} if view.positions == "rotary" else {}


def parts_for(*vias: Any) -> tuple[Part, ...]:
    return ("qk", "embed") if all(via is None for via in vias) else ("qk", "embed", "ov")


class QkTerm:
    """One term of a head's attention score: what its query reads against what its key reads."""

    def __init__(
        self,
        model: Any,
        head: HeadLike,
        query: BasisName,
        key: BasisName,
        query_via: HeadsLike | None,
        key_via: HeadsLike | None,
        embedding: str,
        offset: int,
    ) -> None:
        self.view = view = read(model, *parts_for(query_via, key_via))
        chosen, X = view.heads.one(head), Embedding(view, embedding)
        self.query_path, self.key_path = (view.heads.chain(via, chosen) for via in (query_via, key_via))
        self.query, self.key, self.offset = Basis(X, query, "query"), Basis(X, key, "key"), offset
        if "unembedding" in (query, key):
            require(view, "unembed")
        label = X.label(self.query_path[0].layer, self.key_path[0].layer)
        self.conventions: dict[str, Any] = {"embedding": label, **offset_convention(view, offset)}
        if (query, key) != ("tokens", "tokens"):
            self.conventions |= {"query": query, "key": key}
        is_composed = len(self.query_path + self.key_path) > 2
        self.notes = X.notes + left_out(view, *OF_QK, *(OF_OV if is_composed else ()))

    def factors(
        self, destinations: list[int] | None = None, sources: list[int] | None = None
    ) -> tuple[Float[Tensor, "destination d_head"], Float[Tensor, "source d_head"]]:
        queries = self.query.read_by("Q", self.query_path, self.offset, destinations)
        return queries, self.key.read_by("K", self.key_path, ids=sources)


@analysis
def qk_circuit(
    model: Any,
    head: HeadLike,
    *,
    query: BasisName = "tokens",
    key: BasisName = "tokens",
    query_via: HeadsLike | None = None,
    key_via: HeadsLike | None = None,
    embedding: str = "auto",
    offset: int = 0,
) -> Any:
    """`FactoredMatrix` [destination, source] of how much a head's query matches its key, unscaled.

    `query` and `key` say what each side reads: `"tokens"`, in the form that `embedding` gives them;
    `"positions"`, the rows of `W_pos`; or `"unembedding"`, the direction that predicts each token.
    `query_via` and `key_via` give the term in which that side reads what earlier heads wrote. Under
    rotary positions the source lies `offset` places back. The matrix's `conventions` records the options,
    and its `notes` say what it leaves out.

    >>> import tl_circuits as tlc
    >>> qk_circuit(tlc.load("mini-2l"), "L0H1", query="positions", key="positions").AB.shape
    torch.Size([128, 128])
    """
    term = QkTerm(model, head, query, key, query_via, key_via, embedding, offset)
    queries, keys = term.factors()
    return factored(queries, keys.T, term.notes, **term.conventions)


@analysis
def ov_circuit(model: Any, head: HeadLike, *, via: HeadsLike | None = None, embedding: str = "auto") -> Any:
    """`FactoredMatrix` [source, out] of what attending to a source adds to each logit.

    `via` names the earlier heads of a virtual head, first to last.
    """
    view = read(model, "ov", "embed", "unembed")
    layer, index = view.heads.one(head)
    path, X, attention = view.heads.chain(via, head), Embedding(view, embedding), view.attention(layer)
    values = X.times(through(view, path[:-1], attention.V.W[index]), path[0].layer)
    notes = X.notes + left_out(view, *OF_OV, *OF_LOGITS)
    return factored(values, view.unembedding.table(attention.W_O[index]), notes, embedding=X.label(path[0].layer))


@analysis
def virtual_weights(
    model: Any, writer: HeadLike, reader: HeadLike, kind: str | None = None, *, embedding: str = "auto"
) -> Any:
    """`FactoredMatrix` of the channel from a writer to a later reader, through the residual stream.

    `writer` is `"embedding"` (rows are tokens) or a head (rows are its `z`). `reader` is `"unembedding"`
    (columns are tokens), or a head with `kind` `"Q"`, `"K"` or `"V"`.
    """
    from_tokens, to_tokens = writer in ("embedding", "embed"), reader in ("unembedding", "unembed")
    check_choice("kind", kind, (None, "U") if to_tokens else ("Q", "K", "V"))
    reads: Part = "unembed" if to_tokens else "ov" if kind == "V" else "qk"
    view = read(model, "embed" if from_tokens else "ov", reads)
    path = view.heads.chain(
        *([view.heads.one(h)] for h, skip in ((writer, from_tokens), (reader, to_tokens)) if not skip)
    )
    X = Embedding(view, embedding)
    layer = view.heads.n_layers if to_tokens else path[-1].layer
    if to_tokens:
        right = view.unembedding.directions(slice(None)).sub_(view.unembedding.mean_direction).T
    else:
        right = view.attention(layer).projection(str(kind)).W[path[-1].head].clone()
    omitted = OF_LOGITS if to_tokens else () if kind == "V" else OF_QK
    if from_tokens:
        return factored(X.matrix(layer), right, X.notes + left_out(view, *omitted), embedding=X.label(layer))
    return factored(view.attention(path[0].layer).W_O[path[0].head].clone(), right, left_out(view, *OF_OV, *omitted))


@plain_arithmetic()
def top_entries(circuit: Any, k: int) -> tuple[Float[Tensor, "... rows k"], Int[Tensor, "... rows k"]]:
    """`circuit.AB.topk(k)` without forming the product: the same up to rounding and the order of ties."""
    if not (hasattr(circuit, "A") and hasattr(circuit, "B")):
        raise CircuitsError(
            f"top_entries takes a FactoredMatrix, such as ov_circuit gives; got {type(circuit).__name__}."
        )
    check_count("k", k)
    A, B = (factor.detach().to(working_dtype(circuit.A.dtype)) for factor in (circuit.A, circuit.B))
    if A.numel() == 0:
        raise CircuitsError("The circuit has no rows. Select at least one.")
    if k > B.shape[-1]:
        raise CircuitsError(f"k={k} is more than the circuit's {B.shape[-1]} columns.")
    check_fits("The answer", A.shape[:-1].numel() * k * (8 + A.element_size()), A.device, "Lower k.")
    if not (A.isfinite().all() and B.isfinite().all()):
        raise CircuitsError("The circuit holds NaN or infinity, so its entries have no order.")
    pairs = zip(A.reshape(-1, *A.shape[-2:]), B.reshape(-1, *B.shape[-2:]), strict=True)
    values, ids = zip(*(top_k(rows, columns.T, k) for rows, columns in pairs), strict=True)
    return torch.stack(values).view(*A.shape[:-1], k), torch.stack(ids).view(*A.shape[:-1], k)
