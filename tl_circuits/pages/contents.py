"""The page's sections: which results each shows, how, and how to read them."""

from typing import Literal, NamedTuple

Form = Literal[
    "figure",
    "table",
    "bigrams",
    "browser",
    "attention",
    "diagram",
    "circuit",
    "ablations",
    "group rises",
    "head rises",
    "split",
    "spectra",
    "explanation",
]


class Part(NamedTuple):
    result: str
    reading: str
    forms: tuple[Form, ...] = ("figure",)
    title: str | None = None  # For its figure or table, where the result's own would not do.

    @property
    def anchor(self) -> str:
        """The id of its element, which a finding links to."""
        is_diagram = self.forms[0] in ("diagram", "circuit")
        return self.result.replace("_", "-") + ("-diagram" if is_diagram else "-part")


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
            "Read a row as source … destination → out: at the destination the head looks back to the source, and "
            "then raises the out.",
            ("browser",),
        ),
        Part(
            "table_fidelity",
            "The share of a head's real attention that its table explains; a head led by positions or by "
            "earlier heads scores low, and its QK scores mean less.",
        ),
        Part(
            "skip_trigram_bugs",
            "A head that raises two true triples of one source must also raise their crossing, which the text "
            "contradicts; the cost is what removing that saves. The text has each crossing in “count” of its "
            "“contexts”; the last two columns complete the two true triples.",
            ("table",),
        ),
        Part("position_preferences", "Where each head looks among random tokens; offset 1 is the previous token."),
    ],
    "Copying": [
        Part(
            "ov_eigenvalues",
            "Points to the right of the centre are positive eigenvalues: attending to some mixture of tokens "
            "raises that same mixture. The number is the head's positivity, from −1 to 1.",
        ),
        Part(
            "copying_scores",
            "The grey band is what random weights give. A head near 1 need not copy, so the table has the shares of "
            "tokens whose own logit is raised, first, in the top five, and in the bottom five. A head is said to "
            "copy if its positivity is over 0.7, and over a quarter of tokens are in their own top five.",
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
            ("spectra",),
        ),
    ],
    "Induction": [
        Part(
            "induction_circuit",
            "A previous-token head notes at each position which token came before. An induction head's keys read that "
            "note, so it finds what followed the current token last time, and raises it. Thicker is stronger.",
            ("circuit",),
        ),
        Part(
            "induction_scores",
            "On repeated random tokens, attention to the token after the earlier copy; 1 is perfect.",
        ),
        Part(
            "positivity_plane",
            "Heads in the green corner have weights that suit induction: both circuits have positive eigenvalues, "
            "with the keys read through a previous-token head. Only the diamonds really attend as induction heads.",
        ),
        Part(
            "attention_terms", "The long bars are the pairs of paths that decide where the best induction head looks."
        ),
    ],
    "Attention": [
        Part(
            "attention_on_text",
            "Point at a head, then at a token, to see where it looks. A click holds either one.",
            ("attention",),
            "Attention on text",
        ),
        Part(
            "attention_on_repeats",
            "On random tokens repeated, an induction head draws a stripe below the diagonal in the second copy.",
            ("attention",),
            "Attention on repeated random tokens",
        ),
    ],
    "One prediction": [
        Part(
            "prediction_tokens",
            "One token of the text, followed from the tokens before it to its logit.",
            ("explanation",),
        ),
    ],
    "Ablations": [
        Part(
            "induction_circuit",
            "The loss on the second copy of random tokens when heads, or only their edges from the previous-token "
            "heads, are replaced by their mean; error bars are one standard error. The first table gives each as a "
            "rise over the loss with nothing removed. The second takes one head at a time, as the next chart does.",
            ("ablations", "group rises", "head rises"),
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
        Part(
            "logit_paths",
            "The paths that add most to the right token's logit, or take most from it, on average over the text "
            "under Attention or over a task.",
        ),
        Part("in_context_score", "A falling curve means that the model learns from its context."),
    ],
}
