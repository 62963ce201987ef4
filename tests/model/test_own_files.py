"""Saving and training touch only our own files, whatever is refused and whenever the process dies."""

import json
import random
import shlex
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from commands import run_cli
from forks import Child, command_line, die_at
from models import SHAPE, fresh, same_weights
from models import SQUARES as TEXT

import tl_circuits as tlc
from tl_circuits.training.unlisted_jobs import files_of

DATA = Path(__file__).parents[1] / "data"
TINY = shlex.split("--layers 1 --d-model 8 --n-heads 2 --d-head 4 --n-ctx 8 --batch-size 2 --no-bfloat16 --device cpu")
RUN = TINY + shlex.split("--vocab-size 257 --steps 4 --checkpoint-every 2 --measure-every 2 --snapshots")
MINE = ("notes.txt", "checkpoint/mine.pt", "snapshots/step-000002/plot.png", "snapshots/step-1-best/config.json")


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def add_mine(folder):
    for name in MINE:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def has_mine(folder):
    return all((folder / name).read_text() == "mine" for name in MINE)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 5)
    return tmp_path / "text.txt"


@pytest.fixture
def cli(monkeypatch, capsys):
    return lambda *arguments: run_cli(monkeypatch, capsys, *arguments)


def test_overwrite_removes_the_old_run_only_and_only_once_the_new_can_start(tmp_path, text, cli):
    folder = tmp_path / "my run"
    code, out, err = cli("train", text, "-o", folder, *RUN)
    assert code == 0 and f"report '{folder}'" in out and f"1 document from {text}" in err
    add_mine(folder)
    before, inode = tree(folder), folder.stat().st_ino
    for mistake in (
        "--steps 0",
        "--learning-rate -1",
        "--seed -1",
        "--n-ctx 999",
        "--batch-size 1000000000000",
        "--measure-every 0",
        "--d-model 100000000",
        "--split test",
    ):
        assert cli("train", text, "-o", folder, "--overwrite", *RUN, *mistake.split())[0] == 2
        assert tree(folder) == before, mistake
    for options in ({"callback": "print"}, {"learning_rate": "fast"}):
        with pytest.raises(tlc.CircuitsError, match=next(iter(options))):
            tlc.train(fresh(), TEXT, folder=folder, overwrite=True, **options)
    assert tree(folder) == before

    tlc.train(fresh(0), TEXT, steps=1, folder=folder, overwrite=True)
    files = {name for name, contents in tree(folder).items() if contents}
    assert files == {*MINE, "checkpoint/state.safetensors", "config.json", "weights.safetensors", "counts.safetensors"}
    assert has_mine(folder) and folder.stat().st_ino == inode and tlc.load(folder).cfg.n_layers == 0


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "weights.safetensors", "checkpoint/job.json", "checkpoint", "snapshots"]
)
def test_a_users_file_with_one_of_our_names_is_never_replaced(tmp_path, text, cli, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text('{"model_type": "mine"}')
    before = tree(tmp_path)
    code, _, err = cli("train", text, "-o", tmp_path / "out", "--overwrite", *RUN)
    assert code == 2 and str(path) in err and tree(tmp_path) == before
    if name.count(".") and "/" not in name:
        with pytest.raises(tlc.CircuitsError, match="in the way"):
            tlc.save(tlc.attn_only(0, d_model=4, tokenizer="mini-0l"), tmp_path / "out", overwrite=True)
        assert tree(tmp_path) == before


@pytest.mark.contract
def test_a_model_without_a_tokenizer_leaves_the_users_and_replaces_a_damaged_model(tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    for n_layers in (0, 1):
        tlc.save(fresh(n_layers), tmp_path, overwrite=True)
    assert (tmp_path / "tokenizer.json").read_text() == "mine" and tlc.load(tmp_path).tokenizer is None
    folder = tlc.save(fresh(0), tmp_path / "damaged")
    (folder / "config.json").write_text("{")
    assert tlc.load(tlc.save(fresh(1), folder, overwrite=True)).cfg.n_layers == 1


def test_a_run_in_the_working_folder_and_inside_its_own_corpus_resumes(tmp_path, text, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inode = tmp_path.stat().st_ino
    assert cli("train", ".", "-o", ".", "--overwrite", *RUN)[0] == 0
    weights = Path("weights.safetensors").read_bytes()
    assert cli("train", "-o", ".", "--resume", "--device", "cpu")[0] == 0
    assert Path.cwd().stat().st_ino == inode and Path("weights.safetensors").read_bytes() == weights


def test_an_output_that_cannot_be_written_is_refused_before_any_work(tmp_path, text, cli, monkeypatch):
    def began(*_):
        raise AssertionError("training began")

    with pytest.raises(tlc.CircuitsError, match="Cannot write in"):
        tlc.train(fresh(), TEXT, folder=text / "run", callback=began)
    assert "Cannot write in" in cli("report", "no-such-model", "-o", text / "page.html")[2]
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    with pytest.raises(tlc.CircuitsError, match="needs about .* MB.*has 1 MB free.*fewer snapshots"):
        tlc.train(fresh(), TEXT, folder=tmp_path / "a" / "run", snapshots=True, measure_every=1, callback=began)
    assert list(tmp_path.iterdir()) == [text]


def test_a_live_runs_folder_is_refused_to_a_second_run(tmp_path):
    refusals = []

    def intrude(model, row):
        for options in ({}, {"resume": True}, {"overwrite": True}):
            with pytest.raises(tlc.CircuitsError, match="in use by another run") as refusal:
                tlc.train(fresh(), TEXT, steps=1, folder=tmp_path / "snapshots" / "..", **options)
            refusals.append(refusal)

    model = fresh()
    tlc.train(model, TEXT, steps=1, folder=tmp_path, callback=intrude, snapshots=True)
    assert len(refusals) == 6 and same_weights(tlc.load(tmp_path, device="cpu"), model)


@pytest.mark.parametrize("options", [{}, {"resume": True}])
def test_a_run_that_died_before_its_first_checkpoint_starts_again(tmp_path, options):
    with pytest.raises(ZeroDivisionError):
        tlc.train(fresh(), TEXT, steps=2, folder=tmp_path, snapshots=True, callback=lambda *_: 1 / 0)
    assert len(tlc.train(fresh(), TEXT, steps=2, folder=tmp_path, **options).df) == 2
    with pytest.raises(tlc.CircuitsError, match="not empty.*resume"):
        tlc.train(fresh(), TEXT, steps=2, folder=tmp_path)


def test_resume_never_replaces_a_model_that_has_no_run(tmp_path):
    add_mine(tlc.save(fresh(), tmp_path))
    before = tree(tmp_path)
    with pytest.raises(tlc.CircuitsError, match="no run to resume.*overwrite"):
        tlc.train(fresh(), TEXT, steps=1, folder=tmp_path, resume=True)
    assert tree(tmp_path) == before


def test_files_written_during_saves_are_kept(tmp_path):
    written, done = [], threading.Event()

    def write():
        while not done.wait(0.001):
            written.append(tmp_path / f"{len(written)}.txt")
            written[-1].write_text("mine")

    model, writer = fresh(0), threading.Thread(target=write)
    writer.start()
    try:
        while len(written) < 100 and writer.is_alive():
            tlc.save(model, tmp_path, overwrite=True)
    finally:
        done.set()
        writer.join()
    assert [path.read_text() for path in written] == ["mine"] * max(100, len(written))


def test_a_command_line_run_on_ids_resumes_without_a_tokenizer(tmp_path, cli):
    (tmp_path / "ids.json").write_text(json.dumps(TEXT.tolist()))
    assert cli("train", tmp_path / "ids.json", "-o", tmp_path / "run", *TINY, "--steps", "2")[0] == 0
    assert cli("train", "-o", tmp_path / "run", "--resume", "--device", "cpu")[0] == 0
    assert tlc.load(tmp_path / "run").cfg.d_vocab == int(TEXT.max()) + 1


@pytest.mark.parametrize(("version", "n_documents"), [(1, 6), (2, 7), (3, 3)])
def test_a_stored_job_resumes_on_the_files_that_it_began_with(tmp_path, cli, version, n_documents):
    """The first read a README, raw JSON and two splits, and the second guessed three encodings. All have moved."""
    shutil.copytree(DATA / f"format-{version}-job", tmp_path, dirs_exist_ok=True)
    code, _, err = cli("train", tmp_path / "corpus", "-o", tmp_path / "run", "--resume", "--device", "cpu")
    assert code == 0 and f"in {n_documents} documents" in err
    expected = torch.tensor(json.loads((tmp_path / "unbroken.json").read_text()))
    assert torch.allclose(tlc.load(tmp_path / "run", device="cpu").W_E[1], expected, atol=1e-4)


def test_a_job_of_version_2_keeps_the_splits_that_it_joined(tmp_path):
    names = ["README.md", "evaluation.jsonl", "test.jsonl", "train.jsonl"]
    for name in names:
        (tmp_path / name).write_text('{"text": "Words"}')
    assert [file.path.name for file in files_of([tmp_path], 2, None, None)] == ["evaluation.jsonl", "train.jsonl"]


def test_a_new_job_resumes_on_its_own_files_and_encoding_whatever_joins_them(tmp_path, cli):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "a.txt").write_text("Zażółć gęślą jaźń. " * 9, encoding="cp1250")
    assert cli("train", corpus, "-o", tmp_path / "run", "--encoding", "cp1250", *RUN)[0] == 0
    job = json.loads((tmp_path / "run" / "checkpoint" / "job.json").read_text())
    assert job["files"] == [{"path": str(corpus / "a.txt"), "format": "text", "encoding": "cp1250"}]
    (corpus / "b.txt").write_text("A later arrival.")
    for paths in ([], [corpus]):
        assert cli("train", *paths, "-o", tmp_path / "run", "--resume", "--device", "cpu")[0] == 0
    (corpus / "a.txt").write_text("Other words. " * 20)
    assert "another corpus" in cli("train", "-o", tmp_path / "run", "--resume", "--device", "cpu")[2]


@pytest.mark.parametrize("n_moved", range(4))
def test_a_folder_that_was_left_half_moved_opens_and_is_saved_over(tmp_path, n_moved):
    """Saves once renamed a whole folder of new files, with a marker for each old one to remove, and then emptied it."""
    old, new = old_and_new()
    folder = tlc.save(old, tmp_path / "model")
    pending = tlc.save(new, tmp_path / "new").rename(folder / ".tl_circuits-pending")
    (pending / "tokenizer.json.remove").touch()
    for path in sorted(pending.iterdir())[:n_moved]:
        if path.suffix == ".remove":
            (folder / path.stem).unlink()
            path.unlink()
        else:
            path.replace(folder / path.name)
    assert same_weights(tlc.load(folder, device="cpu"), new)
    assert same_weights(tlc.load(tlc.save(old, folder, overwrite=True), device="cpu"), old)
    assert sorted(tree(folder)) == ["config.json", "tokenizer.json", "weights.safetensors"]


def old_and_new():
    """They differ in which files they have, too."""
    tokenizer = tlc.read_corpus(["text"], vocab_size=257).tokenizer
    return tlc.attn_only(1, **SHAPE | {"d_vocab": 257}, tokenizer=tokenizer, device="cpu"), fresh(0)


def save_and_die(folder, count):
    model = fresh(0)
    die_at(count, folder.parent)
    tlc.save(model, folder, overwrite=True)


@pytest.mark.slow
@pytest.mark.parametrize("exists", [True, False])
def test_a_kill_at_every_step_of_a_save_leaves_a_whole_model(tmp_path, exists):
    old, new = old_and_new()
    outcomes = []
    for count in range(200):
        folder = tmp_path / str(count) / "model"
        folder.parent.mkdir()
        if exists:
            add_mine(tlc.save(old, folder))
        result = Child(save_and_die, folder, count).result()
        is_new = False
        if exists or folder.exists():
            loaded = tlc.load(folder, device="cpu")
            is_new = loaded.cfg.n_layers == 0
            assert same_weights(loaded, new if is_new else old) and (loaded.tokenizer is None) == is_new
        outcomes.append(is_new)
        tlc.save(new, folder, overwrite=True)
        names = {path.name for path in folder.iterdir()} - {"notes.txt", "checkpoint", "snapshots"}
        assert names == {"config.json", "weights.safetensors"} and (not exists or has_mine(folder))
        if result != "killed":
            break
    assert result is None and outcomes == sorted(outcomes) and outcomes.count(False) > 5 and outcomes.count(True) > 2


def train_and_die(folder, count, *arguments):
    steps = die_at(count, folder)
    assert command_line("train", "-o", folder, *arguments) == 0
    return len(steps)


@pytest.mark.slow
@pytest.mark.parametrize("overwrites", [False, True])
def test_after_a_kill_at_a_random_point_the_advice_given_finishes_the_run(tmp_path, text, cli, overwrites):
    start, arguments = tmp_path / "start", [text, *RUN]
    start.mkdir()
    if overwrites:
        assert cli("train", "-o", start, *arguments, "--seed", "1")[0] == 0
        add_mine(start)
    first = [*arguments, "--seed", "0", *["--overwrite"] * overwrites]
    whole = shutil.copytree(start, tmp_path / "whole")
    n_steps = Child(train_and_die, whole, None, *first).result()
    ends = [tlc.load(path, device="cpu") for path in (whole, start) if (path / "config.json").exists()]
    for count in random.Random(0).sample(range(n_steps), 12):
        folder = shutil.copytree(start, tmp_path / str(count))
        assert Child(train_and_die, folder, count, *first).result() == "killed"
        if overwrites:
            assert any(same_weights(tlc.load(folder, device="cpu"), end) for end in ends)
        code, _, err = cli("train", "-o", folder, *first)
        if code:
            assert "--resume" in err and (folder / "checkpoint" / "state.safetensors").exists()
            assert cli("train", "-o", folder, "--resume", "--device", "cpu")[0] == 0
        assert torch.allclose(tlc.load(folder, device="cpu").W_E, ends[0].W_E, atol=1e-5)
        assert tree(folder).keys() == tree(whole).keys() and (not overwrites or has_mine(folder))


def train_until_killed(folder):
    def wait(model, row):
        (folder.parent / "running").touch()
        time.sleep(300)

    tlc.train(fresh(), TEXT, steps=1, folder=folder, callback=wait)


@pytest.mark.slow
def test_another_process_holds_its_folder_until_it_is_killed(tmp_path):
    child = Child(train_until_killed, tmp_path / "run")
    try:
        while child.process.is_alive() and not (tmp_path / "running").exists():
            time.sleep(0.01)
        with pytest.raises(tlc.CircuitsError, match="in use"):
            tlc.train(fresh(), TEXT, steps=1, folder=tmp_path / "run", overwrite=True)
        with pytest.raises(tlc.CircuitsError, match="in use"):
            tlc.save(fresh(), tmp_path / "run", overwrite=True)
    finally:
        child.process.kill()
    assert child.result() == "killed"
    tlc.train(fresh(), TEXT, steps=1, folder=tmp_path / "run")
    assert not list(tmp_path.glob("run/.*")) and tlc.load(tmp_path / "run").cfg.n_layers == 2


def save_often(folder, which):
    model = old_and_new()[which]
    for _ in range(40):
        tlc.save(model, folder, overwrite=True)
        time.sleep(0.01)


@pytest.mark.slow
def test_a_reader_sees_only_whole_models_while_two_processes_save(tmp_path):
    models = old_and_new()
    tlc.save(models[0], tmp_path)
    children, depths = [Child(save_often, tmp_path, which) for which in (0, 1)], set()
    while not all(child.pipe.poll() for child in children):
        loaded = tlc.load(tmp_path, device="cpu")
        depths.add(loaded.cfg.n_layers)
        assert same_weights(loaded, models[1 - loaded.cfg.n_layers])
    assert [child.result() for child in children] == [None, None] and depths == {0, 1}
