"""A labelled block of a head's QK or OV circuit."""

from typing import Any, Literal

import torch

from tl_circuits.core.devices import CPU, check_fits
from tl_circuits.core.errors import CircuitsError, check_choice
from tl_circuits.core.heads import Head, HeadLike, HeadsLike
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.support import read
from tl_circuits.host.view import View
from tl_circuits.results.circuit_table import CircuitTable
from tl_circuits.results.scores import Axis
from tl_circuits.weights.bases import Basis, BasisName, through
from tl_circuits.weights.circuits import QkTerm
from tl_circuits.weights.omissions import OF_LOGITS, OF_OV, left_out
from tl_circuits.weights.typical import Typical

Chosen = TokensLike | slice | None


def _axis(role: str, basis: Basis, ids: list[int]) -> Axis:
    if basis.name == "positions":
        return {role: ids}
    return {role: basis.vocabulary.texts(ids), f"{role}_id": ids}


def _chosen_ids(left: Basis, right: Basis, rows: Chosen, columns: Chosen) -> tuple[list[int], list[int]]:
    row_ids = left.ids(rows, "rows")
    are_alike = (left.name == "positions") == (right.name == "positions")
    if columns is None and rows is not None and are_alike:
        column_ids = [id for id in row_ids if id < right.size] or right.ids(None, "columns")
    else:
        column_ids = right.ids(columns, "columns")
    n_bytes = 3 * len(row_ids) * len(column_ids) * left.view.dtype.itemsize
    remedy = "Name fewer rows or columns, or search the whole circuit with top_entries."
    check_fits(f"A table of {len(row_ids):,} by {len(column_ids):,}", n_bytes, left.view.device, remedy)
    return row_ids, column_ids


def _qk_table(term: QkTerm, rows: Chosen, columns: Chosen) -> CircuitTable:
    view, head = term.view, term.query_path[-1]
    destinations, sources = _chosen_ids(term.query, term.key, rows, columns)
    queries, keys = term.factors(destinations, sources)
    names, is_hidden = (term.query.name, term.key.name), None
    if names == ("positions", "positions"):
        is_hidden = torch.tensor(sources, device=CPU) > torch.tensor(destinations, device=CPU)[:, None]
    attention = view.attention(head.layer)
    note = f"Only differences along a row matter. Entries are not yet divided by {attention.divisor:.3g}"
    notes = (f"{note}, and leave out the query's bias." if attention.Q.b[head.head].any() else f"{note}.", *term.notes)
    if names == ("tokens", "tokens"):
        notes += Typical.of(term.query.X).position_notes([head])
    query, key = (
        " → ".join([name, *map(str, path[:-1])])
        for name, path in zip(names, (term.query_path, term.key_path), strict=True)
    )
    sides = "" if query == key == "tokens" else f", with queries from {query} and keys from {key}"
    return CircuitTable(
        title=f"QK circuit of {head}{sides}",
        tensor=queries @ keys.T,
        conventions=term.conventions,
        notes=notes,
        _axes=(_axis("destination", term.query, destinations), _axis("source", term.key, sources)),
        _value="qk",
        _unit="unscaled score",
        _is_hidden=None if is_hidden is None else is_hidden.to(view.device),
    )


def _ov_table(view: View, path: tuple[Head, ...], embedding: str, rows: Chosen, columns: Chosen) -> CircuitTable:
    X, (layer, index) = Embedding(view, embedding), path[-1]
    tokens, logits = Basis(X, "tokens", "rows"), Basis(X, "unembedding", "columns")
    sources, outs = _chosen_ids(tokens, logits, rows, columns)
    attention = view.attention(layer)
    values = tokens.times(through(view, path[:-1], attention.V.W[index]), path[0].layer, sources)
    written = logits.times(attention.W_O[index].T, layer, outs)
    unscaled = ("Entries are unscaled: the model's norms have yet to divide them by the stream's size.",)
    return CircuitTable(
        title=f"OV circuit of {' → '.join(map(str, path))}",
        tensor=values @ written.T,
        conventions={"embedding": X.label(path[0].layer)},
        notes=(unscaled if view.final_norm.rescales else ()) + X.notes + left_out(view, *OF_OV, *OF_LOGITS),
        _axes=(_axis("source", tokens, sources), _axis("out", logits, outs)),
        _value="ov",
        _unit="unscaled logit",
        _signed=True,
    )


@analysis
def circuit_table(
    model: Any,
    head: HeadLike,
    kind: Literal["QK", "OV"],
    rows: Chosen,
    columns: Chosen = None,
    *,
    query: BasisName = "tokens",
    key: BasisName = "tokens",
    query_via: HeadsLike | None = None,
    key_via: HeadsLike | None = None,
    via: HeadsLike | None = None,
    embedding: str = "auto",
    offset: int = 0,
) -> CircuitTable:
    """A labelled block of `head`'s `qk_circuit` [destination, source] or `ov_circuit` [source, out], with a heat map.

    `kind` is `"QK"` or `"OV"`. `rows` and `columns` are tokens, by text or id, or positions on a side that `query`
    or `key` makes `"positions"`. A slice works too, and `rows=None` takes all. By default the columns are the same
    as the rows, or all of them where only one side is positions. `query_via`, `key_via` and `offset` are as in
    `qk_circuit`, `via` as in `ov_circuit`, and `embedding` as in both.

    >>> import tl_circuits as tlc
    >>> model = tlc.load("mini-2l")
    >>> stripe = circuit_table(model, "L0H1", "QK", range(16), query="positions", key="positions").plot()
    >>> circuit_table(model, "L1H0", "OV", [" if", " for", " in"]).tensor.shape
    torch.Size([3, 3])
    """
    check_choice("kind", kind, ("QK", "OV"))
    if kind == "QK":
        if via is not None:
            raise CircuitsError("via= is for the OV circuit. For QK, say which side: query_via= or key_via=.")
        return _qk_table(QkTerm(model, head, query, key, query_via, key_via, embedding, offset), rows, columns)
    if (query, key, offset) != ("tokens", "tokens", 0) or query_via is not None or key_via is not None:
        raise CircuitsError("query, key, query_via, key_via and offset are for the QK circuit. Leave them out.")
    view = read(model, "ov", "embed", "unembed")
    return _ov_table(view, view.heads.chain(via, view.heads.one(head)), embedding, rows, columns)
