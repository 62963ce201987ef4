"""The terms that a page may use, each in a sentence."""

GLOSSARY = {
    "L1H0": "Attention head 0 of layer 1. Both are counted from 0.",
    "MLP3": "The layer of neurons that follows the attention heads of layer 3.",
    "nats": "The unit of loss. One nat more means that the right token is given e ≈ 2.7 times less probability.",
    "logit": "A token's score before the scores become probabilities. A logit higher by 1 is 2.7 times the odds.",
    "␣ ↵ ⇥": r"In tokens: a space, a new line and a tab. \xe2 is one byte of a longer character.",
    "×11": "In tokens, a run of one character: ␣×11 is eleven spaces.",
    "±": "One standard error: how far a mean may be off because it comes from a sample.",
    "query, key, value": "A head attends where a position's key matches its query, and copies that position's value.",
    "QK, OV": "A head's two circuits. QK decides where it looks, and OV what looking there does to the logits.",
    "positivity": "From −1 to 1, how positive a circuit's eigenvalues are. It hints at copying, and is no proof.",
    "induction head": "Having seen [a][b], it predicts [b] after the next [a]. A previous-token head shows it where.",
    "ablation": "Removing a part of the model, here by putting its mean output in its place.",
}
