"""A transformer as a graph: the nodes that write to the residual stream, and the edges to those that read it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from tl_circuits.core.errors import CircuitsError, check_choice
from tl_circuits.core.heads import Head, HeadGrid, HeadLike, is_one_name

KINDS: tuple[Literal["Q", "K", "V"], ...] = ("Q", "K", "V")


class _Named(str):
    """A node that equals its name, and prints as it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class End(_Named):
    """The embedding, positions included, or the logits."""


class Mlp(_Named):
    """A layer's MLP. It equals its name, such as `"MLP3"`, which will do wherever one is asked for.

    Example:
        >>> import tl_circuits as tlc
        >>> mlp = tlc.Mlp(3)
        >>> mlp, mlp.layer, mlp == "MLP3"
        (MLP3, 3, True)
    """

    layer: int

    def __new__(cls, layer: int) -> "Mlp":
        node = super().__new__(cls, f"MLP{layer}")
        node.layer = layer
        return node

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.layer,)


EMBED, LOGITS = End("embed"), End("logits")

Node = End | Head | Mlp
NodesLike = HeadLike | Iterable[HeadLike]

_ENDS = {"embed": EMBED, "logits": LOGITS}


class Reader(NamedTuple):
    """One input of a node: a head's queries, keys or values, an MLP's input, or the logits'."""

    node: Node
    kind: str | None = None

    def __repr__(self) -> str:
        return f"{self.node}.{self.kind}" if self.kind else str(self.node)


class Edge(NamedTuple):
    """What `source` writes to the residual stream, as `target` reads it. It equals `(source, target, kind)`.

    A head reads the stream three times, so an edge into one has a `kind`: `"Q"`, `"K"` or `"V"`, for its queries, keys
    or values. An edge into an MLP or the logits has None.

    Example:
        >>> import tl_circuits as tlc
        >>> tlc.Edge(tlc.Head(0, 1), tlc.Head(1, 7), "K")
        L0H1 -> L1H7.K
    """

    source: Node
    target: Node
    kind: str | None = None

    @property
    def reader(self) -> Reader:
        return Reader(self.target, self.kind)

    def __repr__(self) -> str:
        return f"{self.source} -> {self.reader}"


@dataclass(frozen=True)
class Path:
    """A route through the model: a `source`, and the `steps` that read what it wrote and pass it on.

    Its `order` is how many heads it passes through, and its `label` is its name among an expansion's terms. With no
    source, it stands for every source at once.

    Example:
        >>> import tl_circuits as tlc
        >>> path = tlc.Path.through([tlc.Head(0, 1), tlc.Head(1, 7)])
        >>> path
        embed -> L0H1.V -> L1H7.V
        >>> path.label, path.order
        ('L0H1 -> L1H7', 2)
    """

    source: Node | None = EMBED
    steps: tuple[Reader, ...] = ()

    @classmethod
    def through(cls, heads: Iterable[Head], source: Node | None = EMBED) -> "Path":
        """A path through the values of heads, which is the only kind that one run has."""
        return cls(source, tuple(Reader(head, "V") for head in heads))

    def then(self, head: Head) -> "Path":
        return Path(self.source, (*self.steps, Reader(head, "V")))

    @property
    def heads(self) -> tuple[Head, ...]:
        return tuple(step.node for step in self.steps if isinstance(step.node, Head))

    @property
    def order(self) -> int:
        return len(self.heads)

    @property
    def last(self) -> Node | None:
        return self.steps[-1].node if self.steps else self.source

    @property
    def edges(self) -> list[Edge]:
        sources = [self.source or EMBED, *(step.node for step in self.steps)]
        return [Edge(source, *step) for source, step in zip(sources, self.steps, strict=False)]

    @property
    def label(self) -> str:
        """As the paper names a term, which takes the embedding and the values for granted."""
        start = [] if self.source == EMBED else [self.source or "*"]
        return " -> ".join(map(str, [*start, *self.heads])) or "direct"

    def __repr__(self) -> str:
        return " -> ".join(map(str, [self.source or "*", *self.steps]))


@dataclass(frozen=True)
class Wiring:
    """The nodes that a model has, and which can read which."""

    heads: HeadGrid
    has_mlps: bool
    parallel: bool = False  # Whether an MLP runs beside its layer's heads, rather than after them.

    def layer(self, node: Node) -> int:
        """The embedding counts as layer -1, and the logits as one past the last."""
        if isinstance(node, End):
            return -1 if node == EMBED else self.heads.n_layers
        return node.layer

    def depth(self, node: Node) -> int:
        """A node reads all that is less deep. Each layer has two depths: its heads', and then its MLP's."""
        after_heads = isinstance(node, Mlp) and not self.parallel
        return 2 * self.layer(node) + (1 if after_heads else 0)

    def feeds(self, source: Node, target: Node) -> bool:
        return self.depth(source) < self.depth(target)

    def feeds_all(self, source: Node, readers: Iterable[Reader]) -> bool:
        return all(self.feeds(source, reader.node) for reader in readers)

    def of_layer(self, layer: int) -> list[Node]:
        heads: list[Node] = [Head(layer, head) for head in range(self.heads.n_heads)]
        return [*heads, Mlp(layer)] if self.has_mlps else heads

    def writers(self) -> list[Node]:
        """In the order that they run."""
        return [EMBED, *(node for layer in range(self.heads.n_layers) for node in self.of_layer(layer))]

    def readers(self) -> list[Reader]:
        readers = []
        for node in [*self.writers()[1:], LOGITS]:
            kinds = KINDS if isinstance(node, Head) else (None,)
            readers += [Reader(node, kind) for kind in kinds]
        return readers

    def n_writers_before(self, node: Node) -> int:
        """The sources of a node are this many of the first `writers`."""
        layers, after_heads = divmod(self.depth(node), 2)
        in_each_layer = self.heads.n_heads + (1 if self.has_mlps else 0)
        in_its_own_layer = self.heads.n_heads if after_heads else 0
        return 1 + layers * in_each_layer + in_its_own_layer  # The 1 is the embedding.

    def edges(self) -> list[Edge]:
        """Reader by reader, and for each its sources, in the order that they run."""
        writers, edges = self.writers(), []
        for node, kind in self.readers():
            edges += [Edge(source, node, kind) for source in writers[: self.n_writers_before(node)]]
        return edges

    def edge_columns(self) -> dict[str, list[str | None]]:
        """`edges` as the columns of a table. There are too many to name one at a time."""
        names: list[str | None] = [str(writer) for writer in self.writers()]
        columns: dict[str, list[str | None]] = {"source": [], "target": [], "kind": []}
        for node, kind in self.readers():
            count = self.n_writers_before(node)
            columns["source"] += names[:count]
            columns["target"] += [str(node)] * count
            columns["kind"] += [kind] * count
        return columns

    def node(self, name: Any) -> Node:
        text = name.strip().lower() if isinstance(name, str) else ""
        if text in _ENDS:
            return _ENDS[text]
        if not (match := re.fullmatch(r"mlp(\d+)", text)):
            return self.heads.one(name, or_else=" Other nodes are 'embed', 'MLP3' and 'logits'.")
        if not self.has_mlps or int(match[1]) >= self.heads.n_layers:
            has = f"MLP0 to MLP{self.heads.n_layers - 1}" if self.has_mlps else "no MLPs"
            raise CircuitsError(f"Unknown node {name}: this model has {has}.")
        return Mlp(int(match[1]))

    def nodes(self, names: Any) -> list[Node]:
        """One node or several, without repeats; None is every head."""
        if names is None:
            return list(self.heads.all())
        return list(dict.fromkeys(map(self.node, [names] if is_one_name(names) else names)))

    def sources(self, names: Any) -> list[Node]:
        nodes = self.nodes(names)
        if LOGITS in nodes:
            raise CircuitsError("The logits write nothing that could be replaced. Name heads, MLPs or 'embed'.")
        return nodes

    def targets(self, names: Any, kind: Any) -> list[Reader]:
        """The readers of these nodes. `kind` applies to the heads among them."""
        nodes = self.nodes(names)
        if EMBED in nodes:
            raise CircuitsError("The embedding reads nothing. A target is a head, an MLP or 'logits'.")
        if any(isinstance(node, Head) for node in nodes):
            check_choice("For an edge into a head, kind", kind, KINDS)
        elif kind is not None and nodes:
            raise CircuitsError(f"kind={kind!r} applies to heads, and {nodes[0]} has one input. Leave kind out.")
        return [Reader(node, kind if isinstance(node, Head) else None) for node in nodes]

    def check_feeds(self, source: Node, target: Node) -> None:
        if not self.feeds(source, target):
            raise CircuitsError(f"{source} cannot feed {target}: a node reads only what was written before it ran.")

    def edge(self, edge: Any) -> Edge:
        if not isinstance(edge, tuple | list) or len(edge) not in (2, 3):
            raise CircuitsError(f"An edge is (source, target, kind), such as ('L4H11', 'L5H5', 'K'); got {edge!r}.")
        kind = edge[2] if len(edge) == 3 else None
        if kind != kind:  # A table writes None as NaN, which alone is not equal to itself.
            kind = None
        source = self.sources([edge[0]])[0]
        reader = self.targets([edge[1]], kind)[0]
        self.check_feeds(source, reader.node)
        return Edge(source, *reader)

    def term(self, label: Any) -> Path:
        """A path of one run, from `"direct"`, `"L0H7 -> L1H2"`, `"MLP0 -> L9H9"`, `"* -> L9H9"` or a list of heads."""
        if label is None or (isinstance(label, str) and label == "direct"):
            return Path()
        if isinstance(label, str):
            parts = label.split("->")
        elif is_one_name(label):
            parts = [label]
        else:
            parts = list(label)
        if parts and isinstance(parts[0], str) and parts[0].strip() == "*":
            if len(parts) == 1:
                raise CircuitsError("'*' stands for all that a head reads. Name the head too, as in '* -> L9H9'.")
            return Path.through(self.heads.chain(parts[1:]), source=None)
        nodes = self.sources(parts)
        for earlier, later in pairwise(nodes):
            self.check_feeds(earlier, later)
        source = nodes.pop(0) if nodes and not isinstance(nodes[0], Head) else EMBED
        if not all(isinstance(node, Head) for node in nodes):
            raise CircuitsError(
                "In one run an MLP can only begin a path, as in 'MLP0 -> L9H9'. trace goes through MLPs."
            )
        return Path.through(self.heads.chain(nodes), source)
