"""Every path of a run, multiplied out in float64."""

from itertools import combinations, product

from models import Dense, token_losses


class Enumerated:
    """Every path, multiplied out from the host's own cache."""

    def __init__(self, model, tokens):
        self.d, self.tokens, self.layers = Dense(model), tokens, range(model.cfg.n_layers)
        self.cache = model.run_with_cache(tokens)[1]
        self.final_scale = self.d.scale(self.cache["resid_post", self.layers[-1]])
        self.constants = [
            model.blocks[i].attn.b_O.detach() + sum(self.d.read("V", (i, h))[1] @ self.d.O((i, h)) for h in range(4))
            for i in self.layers
        ]

    def paths(self, order):
        return [
            tuple(zip(layers, heads, strict=True))
            for layers in combinations(self.layers, order)
            for heads in product(range(4), repeat=order)
        ]

    def carry(self, path, x):
        for head in path:
            x = (
                self.cache["pattern", head[0]][:, head[1]]
                @ (x / self.d.scale(self.cache["resid_pre", head[0]]))
                @ self.d.OV(head)
            )
        return x

    def with_constants(self, path):
        return self.carry(path, self.cache["resid_pre", 0] + sum(self.constants[: path[0][0] if path else None]))

    def loss(self, paths):
        return token_losses(
            sum(map(self.with_constants, paths)) / self.final_scale @ self.d.raw_U + self.d.b_U, self.tokens
        )
