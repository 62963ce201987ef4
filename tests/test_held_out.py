"""What is called held out was not trained on, and a model's default text is not its training text."""

import sysconfig
from dataclasses import replace

import pytest
import torch
from models import SHAPE

import tl_circuits as tlc
from tl_circuits.inputs.reading import as_batch
from tl_circuits.model.provenance import provenance, set_provenance
from tl_circuits.model.view import View
from tl_circuits.pages.default_text import default_text
from tl_circuits.training import code_recipe

# Its last twentieth, which is held out, has tokens of its own.
CORPUS = tlc.Corpus(torch.cat([torch.arange(1900) % 19 + 1, torch.arange(100) % 10 + 20]), None)
OTHER = tlc.Corpus(CORPUS.tokens.flip(0), None)


def measured_tokens(model, corpus):
    return set(as_batch(View(model), corpus).tokens[:, 1:].flatten().tolist())


def test_a_small_corpus_is_measured_whole_only_if_the_model_was_not_trained_on_it(tmp_path):
    model, everything, held_out = tlc.attn_only(1, **SHAPE, device="cpu"), set(range(1, 30)), set(range(20, 30))
    assert measured_tokens(model, CORPUS) == everything
    history = tlc.train(model, CORPUS, steps=30, learning_rate=0.02, folder=tmp_path)
    assert measured_tokens(model, CORPUS) == held_out and measured_tokens(model, OTHER) == everything
    loss = tlc.term_importance(model, CORPUS).df["loss"].iloc[-1]
    assert loss == pytest.approx(history.tensor[-1].item(), abs=1e-3) and loss > history.df["loss"].iloc[-1] + 1

    tlc.train(model, OTHER, steps=1)
    assert measured_tokens(model, CORPUS) == held_out

    older = tlc.load(tmp_path, device="cpu")
    assert provenance(older).training.pop("corpus") and measured_tokens(older, CORPUS) == held_out
    set_provenance(older, replace(provenance(older), counts=None))
    assert measured_tokens(older, CORPUS) == everything


def test_the_mini_models_are_not_measured_on_the_library_that_they_were_trained_on(mini_0l, monkeypatch):
    monkeypatch.setattr(code_recipe, "PACKAGES", ("rich",))
    corpus, name = default_text(mini_0l)
    assert "packages" in name and all("rich" in source.name for source in corpus.sources)


@pytest.mark.slow
def test_the_code_models_are_measured_on_the_library_that_they_never_saw():
    corpus, name = default_text(tlc.load("code-0l", device="cpu"))
    read = {source.name for source in corpus.sources}
    assert "standard library" in name and all(path.startswith(sysconfig.get_path("stdlib")) for path in read)
    assert not read & set(map(str, code_recipe.source_files()))


def test_any_other_model_is_measured_on_prose_as_well_as_code():
    model = tlc.attn_only(0, tokenizer="mini-0l", d_model=8, device="cpu")
    rows = [model.to_string(row) for row in as_batch(View(model), default_text(model).corpus).tokens]
    is_code = torch.tensor(["self." in row or "    return " in row for row in rows])
    is_prose = torch.tensor([row.count(" the ") >= 3 for row in rows]) & ~is_code
    assert is_code.float().mean() > 0.15 and is_prose.float().mean() > 0.15
