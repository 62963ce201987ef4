"""What an analysis of weights leaves out of a model, in words for its result."""

from tl_circuits.model.view import View

_SENTENCES = {
    "QK norm": "QK norm's gains are folded in, but not its division of each query and key by its own size.",
    "score cap": "Attention scores are taken before their soft cap, which shrinks large ones but keeps their order.",
    "window": "Some layers see only a window of recent tokens, and these figures hold only for sources within it.",
    "ALiBi": "ALiBi's penalty for distance is left out.",
    "output norm": (
        "A norm follows each attention layer. Its gain is folded in, but not its scale, so sizes are relative."
    ),
    "logit cap": "Logits are taken before their soft cap, which shrinks large ones but keeps their order.",
}

# The features that bear on each kind of figure.
OF_QK = ("QK norm", "score cap", "window", "ALiBi")
OF_OV = ("output norm",)
OF_LOGITS = ("logit cap",)


def left_out(view: View, *features: str) -> tuple[str, ...]:
    """A sentence for each of these features that the model has."""
    present = view.adapter.features()
    return tuple(_SENTENCES[feature] for feature in dict.fromkeys(features) if feature in present)
