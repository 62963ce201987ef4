"""CPR and CMD, as the Mechanistic Interpretability Benchmark scores GPT-2's indirect-object circuits.

The pairs are those of a file that you give, and are not MIB's test pairs, so these are not its leaderboard's figures.
"""

import argparse

import numpy as np
import pandas as pd
from tasks import pairs_from_csv

import tl_circuits as tlc

SHARES = np.array([0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]) / 100
EDGE = ["source", "target", "kind"]


def curve(model: tlc.Model, ranked: pd.DataFrame, pairs: dict) -> pd.DataFrame:
    """The figures of each of MIB's shares of the edges, taken from the top."""
    sizes = (SHARES * len(ranked)).astype(int)
    tests = [tlc.evaluate(model, ranked[EDGE].head(size), **pairs, controls=False) for size in sizes]
    rows = [(test.faithfulness, test.agreement, test.kl_share) for test in tests]
    return pd.DataFrame(rows, index=sizes, columns=["faithfulness", "agreement", "KL share"])


def area(values: pd.Series) -> float:
    heights = values.to_numpy()
    return float((np.diff(SHARES) * (heights[1:] + heights[:-1]) / 2).sum())


def report(name: str, model: tlc.Model, scored: pd.DataFrame, pairs: dict) -> None:
    """CPR ranks by signed score, and CMD by size. A helpful edge's `score` is positive."""
    by_sign, by_size = (
        curve(model, scored.sort_values("score", key=key, ascending=False, kind="stable"), pairs) for key in (None, abs)
    )
    cpr, cmd = area(by_sign["faithfulness"]), area((1 - by_size["faithfulness"]).abs())
    print(f"{name}: CPR {cpr:.3f}, CMD {cmd:.4f}\n{by_size.round(2).to_string()}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", help="a CSV in the form of MIB's ioi-gpt2.csv")
    parser.add_argument("circuit", nargs="?", help="a circuit in MIB's JSON, to score beside ours")
    parser.add_argument("--reversed", action="store_true", help="its helpful edges are negative")
    parser.add_argument("--tested", type=int, default=64, help="how many pairs score, after the 128 that rank")
    parser.add_argument("--found", help="find_circuit's result on those 128, if you have saved it")
    options = parser.parse_args()

    model = tlc.load("gpt2")
    ranking, scoring = (pairs_from_csv(options.pairs, rows) for rows in (slice(128), slice(128, 128 + options.tested)))
    print(__doc__)
    traced = tlc.trace(model, **ranking, n_paths=0).df
    report("trace", model, traced.assign(score=traced["effect"]), scoring)
    found = tlc.load_circuit(options.found) if options.found else tlc.find_circuit(model, **ranking)
    refined = found.ranking.df
    report("refined", model, refined.assign(score=refined["score"] * np.sign(refined["effect"])), scoring)
    if options.circuit:
        given = tlc.load_circuit(options.circuit).ranking.df
        report(options.circuit, model, given.assign(score=given["score"] * (-1 if options.reversed else 1)), scoring)


if __name__ == "__main__":
    main()
