import json
import os
from pathlib import Path

import pytest
import torch
from models import SHAPE, close, random_model, random_tokens

import tl_circuits as tlc

pytestmark = pytest.mark.contract

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def saved(tmp_path, mini_1l):
    return tlc.save(mini_1l, tmp_path / "model")


@pytest.mark.parametrize(
    "options",
    [
        {"n_layers": 0},
        {"norm": "RMS", "positions": "rotary", "n_key_value_heads": 2, "rotary_dim": 4},
        {"norm": None, "attn_scale": 3.0},
        {"final_rms": True, "n_layers": 3},
        {"dtype": torch.bfloat16},
    ],
)
def test_a_saved_model_gives_the_same_logits(host, options, tmp_path):
    model = random_model(host=host, **options)
    loaded, tokens = tlc.load(tlc.save(model, tmp_path / "a" / "b"), device="cpu"), random_tokens(model)
    assert loaded.W_E.dtype == model.W_E.dtype
    close(loaded(tokens), model(tokens), 0.2 if "dtype" in options else 1e-6)


def test_format_1_opens_on_every_host():
    """Saved by HookedTransformer 2.18, with rotary halves and unscaled attention, which bridges lack."""
    model = tlc.load(DATA / "format-1-model", device="cpu")
    expected = json.loads((DATA / "format-1-logits.json").read_text())
    close(model(torch.tensor(expected["tokens"]))[0, -1], torch.tensor(expected["logits"]), 1e-4)


def test_the_tokenizer_and_counts_travel_without_pickle(saved, mini_1l):
    assert sorted(path.name for path in saved.iterdir()) == [
        "config.json",
        "counts.safetensors",
        "tokenizer.json",
        "weights.safetensors",
    ]
    loaded = tlc.load(saved, device="cpu")
    assert torch.equal(loaded.to_tokens("naïve  café\n"), mini_1l.to_tokens("naïve  café\n"))
    table = tlc.skip_trigrams(loaded, "L0H0")
    assert table.conventions["frequencies"] == "counted in training"
    assert table.df.equals(tlc.skip_trigrams(mini_1l, "L0H0").df)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def flip_a_bit(folder):
    contents = bytearray((folder / "weights.safetensors").read_bytes())
    contents[-9] ^= 1
    (folder / "weights.safetensors").write_bytes(contents)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "weights.safetensors does not match"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda f: (f / "config.json").unlink(), "config.json is missing"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "config.json").write_text("[]"), "damaged"),
        (lambda f: edit_config(f, lambda c: c.pop("architecture")), "lacks 'architecture'"),
        (lambda f: edit_config(f, lambda c: c["architecture"].update(d_head=3)), "shapes"),
        (lambda f: edit_config(f, lambda c: c["architecture"].update(n_heads="8")), "damaged.*n_heads"),
        (lambda f: edit_config(f, lambda c: c.update(format_version=3)), "newer format.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(saved, damage, message):
    damage(saved)
    with pytest.raises(tlc.CircuitsError, match=message):
        tlc.load(saved)


def test_nothing_is_overwritten_unasked(saved):
    other = tlc.attn_only(0, **SHAPE)
    (saved / "notes.txt").write_text("mine")
    with pytest.raises(tlc.CircuitsError, match="overwrite=True"):
        tlc.save(other, saved)
    assert tlc.load(saved).cfg.n_layers == 1
    tlc.save(other, saved, overwrite=True)
    assert tlc.load(saved).cfg.n_layers == 0 and (saved / "notes.txt").read_text() == "mine"
    assert not (saved / "tokenizer.json").exists()


def test_a_failed_save_leaves_the_old_model_or_nothing(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for folder in (saved, saved.with_name("new")):
        with pytest.raises(OSError, match="No space"):
            tlc.save(tlc.attn_only(0, **SHAPE), folder, overwrite=True)
    assert list(saved.parent.iterdir()) == [saved] and tlc.load(saved).cfg.n_layers == 1


def test_what_cannot_be_saved_or_found_is_refused(tmp_path):
    with pytest.raises(tlc.CircuitsError, match="has MLPs"):
        tlc.save(random_model(attn_only=False, d_mlp=8), tmp_path / "mlp")
    for name in ("mini-3l", tmp_path / "absent"):
        with pytest.raises(tlc.CircuitsError, match="no model or folder.*mini-2l"):
            tlc.load(name)
