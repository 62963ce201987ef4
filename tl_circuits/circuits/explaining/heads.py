"""What each drawn head does in this run: where it attends, what it moves, and whose writing sends it there."""

from typing import NamedTuple

import pandas as pd
import torch

from tl_circuits.circuits.explaining.one_run import OneRun
from tl_circuits.core.graph import LOGITS
from tl_circuits.core.heads import Head, by_layer


class InTheRun(NamedTuple):
    heads: pd.DataFrame  # A row for each head, with its destination and its main source.
    sources: pd.DataFrame  # A row for each head and each position up to its destination.
    writers: pd.DataFrame  # A row for each head and each writer that it reads.


def read_heads(run: OneRun, heads: list[Head], edges: pd.DataFrame, nodes: pd.DataFrame) -> InTheRun:
    """A head whose largest edge goes to the logits is read at the last position, and its main source is the one with
    the largest direct effect. Any other is read where it matters most, and its main source is the one it moves most of.
    """
    view, ids = run.view, run.frozen.batch.tokens[0].tolist()
    texts, last = view.vocabulary.texts(ids), len(ids) - 1
    main_reader = edges.drop_duplicates("source").set_index("source")["target"]
    matters_at = nodes.set_index("node")["position"]
    summaries, sources, writers = [], [], []
    for layer, chosen in by_layer(heads).items():
        names = [str(Head(layer, index)) for index in range(view.heads.n_heads)]
        is_direct = [main_reader[name] == LOGITS for name in names]
        places = [last if direct else int(matters_at[name]) for name, direct in zip(names, is_direct, strict=True)]
        destinations = run.frozen.batch.tokens.new_tensor(places)
        attending = run.attending(layer, destinations)
        by_direct = torch.tensor(is_direct, device=view.device)
        main = attending.direct.abs().argmax(1).where(by_direct, attending.moved.argmax(1))
        leads = run.score_leads(layer, destinations, main).cpu().numpy()
        (attention, moved, direct), main_places = torch.stack(list(attending)).cpu().numpy(), main.tolist()

        for index in chosen:
            name, destination, source = names[index], places[index], main_places[index]
            seen = slice(destination + 1)
            summaries.append((name, destination, source, texts[source], ids[source], attention[index, source]))
            tokens = {"position": range(destination + 1), "token": texts[seen], "token_id": ids[seen]}
            numbers = {"attention": attention[index, seen], "moved": moved[index, seen], "direct": direct[index, seen]}
            sources.append(pd.DataFrame({"head": name} | tokens | numbers))
            parts = {"writer": run.score_writers(layer), "query": leads[index, :, 0], "key": leads[index, :, 1]}
            writers.append(pd.DataFrame({"head": name} | parts))
    summary = pd.DataFrame(summaries, columns=["head", "destination", "source", "token", "token_id", "attention"])
    return InTheRun(summary, pd.concat(sources, ignore_index=True), pd.concat(writers, ignore_index=True))
