"""How many made-up names a model finishes on their second appearance: python names.py MODEL...

It is shown the first half of the name's tokens. Each of the rest must then be its top prediction.
"""

import random
import sys

import torch

import tl_circuits as tlc

ONSETS = ["b", "br", "d", "dr", "f", "gl", "k", "m", "p", "pl", "qu", "sk", "t", "th", "v", "w", "z"]
VOWELS = ["a", "e", "i", "o", "u", "oo", "ar", "or"]
ENDS = ["", "", "n", "l", "m", "x", "ck", "sh"]


def prompts(count: int = 100, seed: int = 0) -> list[tuple[str, str]]:
    """What comes before the second appearance, and the name. Half are people, and half variables."""
    draw = random.Random(seed)

    def word(n_syllables: int) -> str:
        return "".join(draw.choice(ONSETS) + draw.choice(VOWELS) + draw.choice(ENDS) for _ in range(n_syllables))

    people = [word(3).capitalize() for _ in range(count // 2)]
    variables = [f"{word(2)}_{word(1)}" for _ in range(count // 2)]
    return [(f"# Captain {name} opened the letter, and then Captain", f" {name}") for name in people] + [
        (f"x = 1\nif x:\n    {name} = 3\n    return", f" {name}") for name in variables
    ]


@torch.no_grad()
def finishes(model: tlc.Model, before: str, name: str) -> bool:
    tokens = model.to_tokens(before + name)
    n_hidden = (tokens.shape[1] - model.to_tokens(before).shape[1]) // 2
    predicted = model(tokens)[0, :-1].argmax(-1)
    return torch.equal(predicted[-n_hidden:], tokens[0, -n_hidden:])


def share_finished(model: tlc.Model) -> float:
    cases = prompts()
    return sum(finishes(model, *case) for case in cases) / len(cases)


if __name__ == "__main__":
    for model_name in sys.argv[1:]:
        print(f"{model_name}: {share_finished(tlc.load(model_name)):.0%}")
