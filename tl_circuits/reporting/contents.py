"""The page's sections: which results each shows, how, and how to read them."""

from typing import Literal, NamedTuple

Form = Literal["figure", "table", "bigrams", "browser", "attention", "diagram", "ablations", "split"]


class Part(NamedTuple):
    result: str
    reading: str
    forms: tuple[Form, ...] = ("figure",)


SECTIONS: dict[str, list[Part]] = {
    "Bigrams": [
        Part(
            "bigrams",
            "Each common token, and the tokens that it raises on its own, through the direct path from the "
            "embedding to the unembedding.",
            ("bigrams",),
        )
    ],
    "Skip-trigrams": [
        Part(
            "skip_trigrams",
            "Read a row as source … destination → out: at one of the destinations the head looks back to the "
            "source, and then raises the outs. These are tendencies, not probabilities.",
            ("browser",),
        ),
        Part(
            "table_fidelity",
            "The share of a head's real attention that its table explains; a head led by positions or by "
            "earlier heads scores low, and its rows above mean less.",
        ),
        Part(
            "skip_trigram_bugs",
            "A head that raises two true triples of one source must also raise their crossing, which the text "
            "contradicts; the cost is what removing that saves.",
            ("table",),
        ),
        Part("position_preferences", "Where each head looks among random tokens; offset 1 is the previous token."),
    ],
    "Copying": [
        Part(
            "ov_eigenvalues",
            "Points to the right of the centre are positive eigenvalues: attending to a token raises that same "
            "token. The number is the head's positivity, from −1 to 1.",
        ),
        Part(
            "copying_scores",
            "Heads near 1 copy, and the grey band is what random weights give. The table has the shares of tokens "
            "whose own logit is raised, first, in the top five, and in the bottom five.",
            ("figure", "table"),
        ),
    ],
    "Composition": [
        Part(
            "k_composition",
            "A line means that the upper head's queries, keys or values read what the lower head writes, more "
            "than random weights would; thicker is stronger.",
            ("diagram",),
        ),
        Part("q_composition", "How much each target's queries read each source, above chance."),
        Part("k_composition", "The same for keys, which is how induction heads read a previous-token head."),
        Part("v_composition", "The same for values, which makes virtual heads."),
        Part("composition_importance", "What the text's loss gains when one kind of composition is cut everywhere."),
        Part(
            "residual_subspaces",
            "Where these curves fall low, the embeddings leave room in the residual stream for heads to talk.",
        ),
    ],
    "Induction": [
        Part(
            "induction_scores",
            "On repeated random tokens, attention to the token after the earlier copy; 1 is perfect.",
        ),
        Part(
            "positivity_plane",
            "Induction heads sit in the green corner: they match a token with the one before their source, and "
            "copy the source.",
        ),
        Part(
            "attention_terms", "The long bars are the pairs of paths that decide where the best induction head looks."
        ),
    ],
    "Attention": [
        Part(
            "attention_on_text",
            "Point at a head, then at a token, to see where it looks; attention is weighted by how much it moves.",
            ("attention",),
        ),
        Part(
            "attention_on_repeats",
            "On random tokens repeated, an induction head draws a stripe below the diagonal in the second half.",
            ("attention",),
        ),
    ],
    "Ablations": [
        Part(
            "induction_circuit",
            "The loss on the second copy of random tokens when heads, or only their edges from the previous-token "
            "heads, are replaced by their mean; error bars are one standard error.",
            ("ablations", "table"),
        ),
        Part(
            "ablation_sweep",
            "The rise in loss when one head at a time is replaced by its mean: on that second copy, or for a task, "
            "at the positions that count.",
        ),
    ],
    "Term importance": [
        Part(
            "term_importance",
            "Nats saved on text by the direct path (order 0), by single heads (order 1), and by chains of heads.",
            ("figure", "split"),
        ),
        Part("logit_paths", "The largest paths to the right token's logit, on the text under Attention or on a task."),
        Part("in_context_score", "A falling curve means that the model learns from its context."),
    ],
}
