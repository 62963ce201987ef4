"""Activation patching and path patching: what is lost when a node writes what it wrote on another input."""

from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.graph import Node, NodesLike, Reader
from tl_circuits.core.vocabulary import TokensLike
from tl_circuits.inputs.positions import Positions, mask_for_batch
from tl_circuits.inputs.reading import Input
from tl_circuits.model.borrowing import analysis
from tl_circuits.model.library import Model
from tl_circuits.model.support import read
from tl_circuits.model.view import View
from tl_circuits.passes.changes import Change, Kind
from tl_circuits.passes.edges import require_edges
from tl_circuits.passes.labels import longest_row
from tl_circuits.passes.measures import Metric, chosen_measure
from tl_circuits.passes.pairs import read_pairs
from tl_circuits.passes.replacements import Replacement
from tl_circuits.passes.sweeper import Case, Sweeper
from tl_circuits.results.effects import Patching, node_axis, position_axis


def _patched_nodes(view: View, names: NodesLike | None, readers: tuple[Reader, ...]) -> list[Node]:
    wiring = view.wiring
    if names is None:
        heads_and_mlps = wiring.writers()[1:]
        nodes = [node for node in heads_and_mlps if wiring.feeds_all(node, readers)]
    else:
        nodes = wiring.sources(names)
    if not nodes:
        raise CircuitsError("There is no head or MLP to patch. Name nodes, such as 'embed', that come before into=.")
    for reader in readers:
        wiring.check_feeds(max(nodes, key=wiring.depth), reader.node)
    return nodes


@analysis
def patch(
    model: Model,
    clean: Input,
    corrupt: Input,
    *,
    target: TokensLike | None = None,
    versus: TokensLike | None = None,
    metric: Metric | None = None,
    nodes: NodesLike | None = None,
    into: NodesLike | None = None,
    kind: Kind | None = None,
    positions: Positions | None = None,
    by_position: bool = False,
    freeze_scale: bool = False,
) -> Patching:
    """Which heads and MLPs carry the difference between two prompts: what is lost when each is patched.

    To patch a node is to run `clean`, but make that node write what it wrote on `corrupt`. Its effect is clean minus
    patched, so a node that helps the answer is positive. With `into`, only one reader sees the change, which is called
    path patching.

    Args:
        model: A TransformerLens model.
        clean: Prompts on which the model shows the behaviour: text, a list of texts, or token ids.
        corrupt: The same prompts with the cause of the behaviour changed. Rows pair up, with equal lengths in each
            pair. One row may stand for all.
        target: The token whose logit is measured, at each row's last real position: one, or one for each row.
        versus: A token whose logit is subtracted, given in the same way.
        metric: In place of `target`, a function of `(logits, tokens)` that gives one number for each row. `tokens` are
            always the clean ones. In the logits, a row's padding repeats its last real position. A metric with a
            third argument is also given the mask of real tokens.
        nodes: What to patch, one at a time, which may include `"embed"`. By default every head and MLP, or those
            before `into`.
        into: The head, MLP or `"logits"` that alone sees the change, or several.
        kind: If `into` is a head, which of its inputs: `"Q"`, `"K"` or `"V"`.
        positions: Where to patch, as indices, a slice or a mask. They count within each row, so -1 is each row's last.
        by_position: Whether to patch each position alone.
        freeze_scale: With `into`, whether that reader's norm goes on dividing by the same scale.

    Returns:
        A `Patching`, whose `.tensor` is [node], or [node, position]. `.df` has `node`, `effect` and `standard_error`.
        `.clean` and `.corrupt` are what is measured on the two inputs, unpatched.

    Example:
        >>> import tl_circuits as tlc
        >>> model = tlc.load("mini-2l")
        >>> clean, corrupt = "a red tree, a white ship, a red", "a white tree, a red ship, a red"
        >>> keys = tlc.patch(model, clean, corrupt, target=" tree", into="L1H0", kind="K")
        >>> keys.top(1)["node"].tolist()  # The induction head's keys read the previous-token head.
        ['L0H1']
    """
    view = read(model, "heads")
    view.heads.need_layers(1, "patch")
    if kind is not None and into is None:
        raise CircuitsError("kind= needs into=, the head whose queries, keys or values see the change.")
    readers = () if into is None else tuple(view.wiring.targets(into, kind))
    chosen = _patched_nodes(view, nodes, readers)
    if readers:
        require_edges(view, readers)
    clean_rows, corrupt_rows = read_pairs(view, clean, corrupt)
    measure = chosen_measure(view, clean_rows, target, versus, metric)
    covered = mask_for_batch(positions, clean_rows)
    if not covered.any():
        raise CircuitsError("positions holds no real token, so there is nothing to patch.")

    changes = [Change((node,), readers or None, freeze_scale=freeze_scale) for node in chosen]
    axes, shape = [node_axis(view.wiring, chosen)], [len(chosen)]
    if by_position:
        places = covered.any(0).nonzero()[:, 0].tolist()
        cases = [Case([change], place) for change in changes for place in places]
        axes.append(position_axis(places))
        shape.append(len(places))
    else:
        cases = [Case([change]) for change in changes]
    swept = Sweeper(measure, corrupt_rows, covered, source_feels_hooks=True).sweep(cases, "Patching")
    lost = 0 - swept.changes  # Negating would print no effect as -0.0.
    # A metric is still given the clean tokens here, since they name the answer.
    on_corrupt = Sweeper(measure, Replacement(), inputs=corrupt_rows).sweep([], "Baseline").baseline

    title = "Patching each node"
    if readers:
        title += f" into {', '.join(map(str, readers))}"
    return Patching(
        title=title,
        tensor=view.take(lost).view(shape),
        clean=swept.baseline,
        corrupt=on_corrupt,
        conventions={"effect": "clean minus patched", "measure": measure.unit, "pairs": len(clean_rows)},
        notes=tuple(dict.fromkeys(clean_rows.notes + corrupt_rows.notes + measure.notes)),
        _axes=tuple(axes),
        _value="effect",
        _unit=f"{measure.unit} lost",
        _extras={"standard_error": view.take(swept.change_errors).view(shape)},
        _nodes=tuple(chosen),
        _first_row=longest_row(view, clean_rows),
    )
