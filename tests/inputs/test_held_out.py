"""What is called held out was not trained on, and a model's default text is not its training text."""

import json
import shutil
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from models import SHAPE
from toys import draw, losses, sorter, sorting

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


ANSWERS = torch.randint(10, (200,), generator=torch.Generator().manual_seed(0))


def arbitrary(batch_size, generator):
    """One of 200 questions, its random answer, and some noise. Only memory could answer it."""
    questions, noise = torch.randint(200, (2, batch_size), generator=generator)
    return torch.stack([questions, ANSWERS[questions], noise], 1)


@pytest.mark.parametrize("data", [arbitrary, draw(arbitrary, 4000)], ids=["sampled", "stored"])
def test_no_copy_of_a_tasks_held_out_rows_is_trained_on(data):
    model = sorter(d_vocab=200, d_vocab_out=10, n_ctx=3)
    options = {"steps": 80, "learning_rate": 0.03, "measure_every": 80, "bfloat16": False}
    history = tlc.train(model, data, loss_positions=[0], **options)
    is_learnt = losses(model, torch.stack([torch.arange(200), ANSWERS], 1), [0])[:, 0] < 0.5
    assert 180 <= is_learnt.sum() <= 196 and history.df["held_out_accuracy"].iloc[-1] <= 0.4
    assert "no copy of them is trained on" in repr(history)


@pytest.mark.parametrize("is_sampled", [True, False])
def test_a_task_of_one_row_trains_and_has_no_held_out_figure(is_sampled):
    def constant(batch_size, generator):
        return torch.arange(5).expand(batch_size, -1)

    history = tlc.train(sorter(), constant if is_sampled else constant(9, None), steps=10, measure_every=5)
    assert history.tensor.isnan().all() and history.df["loss"][2] < history.df["loss"][1]
    assert "too few different rows" in repr(history) and history.plot().data


@pytest.mark.parametrize("name", ["sampled", "stored"])
def test_a_task_that_began_before_rows_were_kept_apart_resumes_on_its_own_batches(name, tmp_path):
    """The folders are from the release before, stopped at step 3. The losses are of its unbroken runs."""
    stored = Path(__file__).parents[1] / "data" / "overlapping-task-runs"
    shutil.copytree(stored / name, tmp_path / "run")
    model = tlc.attn_only(1, d_model=4, n_heads=1, d_head=2, d_vocab=12, n_ctx=12, device="cpu")
    data = sorting if name == "sampled" else draw(sorting, 40).repeat(2, 1)
    options = {"steps": 6, "batch_size": 32, "measure_every": 3, "bfloat16": False}
    history = tlc.train(model, data, folder=tmp_path / "run", resume=True, **options)
    unbroken = json.loads((stored / "unbroken.json").read_text())[name]
    assert history.df[["loss", "held_out_loss"]].iloc[-1].tolist() == pytest.approx(unbroken, abs=1e-5)
    assert "may also be trained on" in repr(history)
