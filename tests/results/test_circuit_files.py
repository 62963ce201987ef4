"""Circuits saved, loaded and combined."""

import gzip
import json
from pathlib import Path

import pytest
from models import induction_pairs, random_model, random_tokens, wired_induction

import tl_circuits as tlc

UNVERSIONED = Path(__file__).parents[1] / "data" / "unversioned-circuit.json"
CLEAN, CORRUPT, ANSWERS = induction_pairs(8)
SWAPPED = CLEAN[:, [0, 3, 2, 1, 4, 5]]


@pytest.fixture(scope="module")
def model():
    return wired_induction()


@pytest.fixture(scope="module")
def found(model):
    return tlc.find_circuit(model, CLEAN, SWAPPED, target=ANSWERS)


def agreement(model, circuit):
    return tlc.evaluate(model, circuit, CLEAN, SWAPPED, target=ANSWERS).agreement


def test_our_json_opens_whole(model, found, tmp_path):
    path = found.save(tmp_path / "circuit.json")
    loaded = tlc.load_circuit(path)
    assert loaded and loaded.edges == found.edges and repr(loaded) == repr(found)
    assert json.loads(loaded.save(tmp_path / "again.json").read_text()) == json.loads(path.read_text())
    assert agreement(model, path) == agreement(model, str(path)) == pytest.approx(1, abs=1e-4)


def test_a_file_from_before_there_were_versions_opens_whole(model):
    stored, loaded = json.loads(UNVERSIONED.read_text()), tlc.load_circuit(UNVERSIONED)
    assert "format_version" not in stored and loaded.faithfulness == stored["faithfulness"] and loaded
    assert loaded.df["effect"].tolist() == [row["effect"] for row in stored["rows"]]
    assert loaded.curve.df.to_dict("records") == stored["curve"]["rows"]
    assert agreement(model, loaded) == pytest.approx(1, abs=1e-4)


def test_mibs_format(model, found, tmp_path):
    path = found.save(tmp_path / "mib.json", format="mib")
    stored = json.loads(path.read_text())
    kept = {name for name, edge in stored["edges"].items() if edge["in_graph"]}
    assert kept == {"input->a0.h1<v>", "a0.h1->a1.h2<k>", "a1.h2->logits"} and len(stored["edges"]) == 9 + 36 + 7
    assert stored["cfg"] == {"n_layers": 2, "n_heads": 3, "parallel_attn_mlp": False, "d_model": 97}
    assert all(stored["edges"][name]["score"] > 0 for name in kept) and not stored["nodes"]["a0.h0"]["in_graph"]
    (tmp_path / "mib.json.gz").write_bytes(gzip.compress(b"\xef\xbb\xbf" + path.read_bytes()))
    assert set(tlc.load_circuit(tmp_path / "mib.json.gz").edges) == set(found.edges)


def test_circuits_combine(model, found):
    other = tlc.find_circuit(model, CLEAN, CORRUPT, target=ANSWERS)
    ours, theirs = set(found.edges), set(other.edges)
    combined = [set(circuit.edges) for circuit in (found & other, found | other, found - other)]
    assert combined == [ours & theirs, ours | theirs, ours - theirs] and all(combined)
    assert [agreement(model, found | other), agreement(model, found - other)] == pytest.approx([1, 0], abs=1e-3)


def test_a_file_for_another_model_is_refused_by_name(found, tmp_path):
    other = random_model()
    tokens = random_tokens(other)
    for path in (found.save(tmp_path / "ours.json"), found.save(tmp_path / "mib.json", format="mib"), UNVERSIONED):
        with pytest.raises(tlc.CircuitsError, match=f"{path.name} is for a model with"):
            tlc.evaluate(other, path, tokens, tokens.flip(0), target=3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace('"source"', '"sauce"'),
        lambda text: text.replace('"format_version": 1', '"format_version": 99'),
    ],
)
def test_a_damaged_file_is_refused_by_name(found, tmp_path, damage):
    path = found.save(tmp_path / "circuit.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(tlc.CircuitsError, match="circuit.json"):
        tlc.load_circuit(path)
