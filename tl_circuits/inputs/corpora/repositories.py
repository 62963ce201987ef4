"""A dataset's folder, as `save_to_disk` writes it or the Hugging Face Hub lays it out: which files are the data."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.corpora.compression import inner_suffix
from tl_circuits.inputs.corpora.formats import holds_rows
from tl_circuits.inputs.corpora.notes import Notes, quoted, shown, some

Splits = dict[str, list[Path]]

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|citation|notice|changelog)(\.(md|txt|rst|cff|bib))?"
    r"|dataset_infos?\.json|_success|_(common_)?metadata|cache-[0-9a-f_of]+\.arrow|.*\.lock",
    re.IGNORECASE,
)
_PICTURES = (".png", ".jpg", ".jpeg", ".gif")
_CARD = re.compile(r"---\n(.*?)\n---", re.DOTALL)
_CARD_KEYS = {"configs", "dataset_info", "task_categories", "size_categories", "pretty_name"}
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


def is_paperwork(path: Path) -> bool:
    """Whether it is about a dataset rather than part of it: a README, a licence, metadata or a cache."""
    return bool(_PAPERWORK.fullmatch(path.name))


def _listed(path: Path, key: str) -> list[Any] | None:
    """A list in one of the JSON files that `save_to_disk` writes, if the file is one."""
    try:
        return list(json.loads(path.read_bytes())[key])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _saved_shards(folder: Path) -> list[Path] | None:
    shards = _listed(folder / "state.json", "_data_files")
    if shards is None:
        return None
    paths = [folder / Path(shard["filename"]).name for shard in shards]
    for path in paths:
        if not path.is_file():
            raise CircuitsError(f"{shown(path)} is missing from its saved dataset. Copy the folder again.")
    return paths


def saved_splits(folder: Path) -> Splits | None:
    """The data of a `save_to_disk` folder. The Arrow files beside it are caches of what `map` made of it."""
    if (shards := _saved_shards(folder)) is not None:
        return {"": shards}
    if (names := _listed(folder / "dataset_dict.json", "splits")) is None:
        return None
    splits = {}
    for name in map(str, names):
        if (shards := _saved_shards(folder / name)) is None:
            raise CircuitsError(f"{shown(folder)} has lost its split {name!r}. Copy the folder again.")
        splits[name] = shards
    return splits


def _card(folder: Path) -> dict[str, Any]:
    """A dataset's card: the YAML at the top of its README."""
    try:
        found = _CARD.match((folder / "README.md").read_text("utf-8-sig"))
        card = yaml.safe_load(found[1]) if found else None
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return card if isinstance(card, dict) else {}


def is_declared(folder: Path) -> bool:
    """Whether the folder says that it is a dataset."""
    has_info = any((folder / name).is_file() for name in ("dataset_info.json", "dataset_infos.json"))
    return has_info or not _CARD_KEYS.isdisjoint(_card(folder))


def looks_like_a_repository(files: list[Path]) -> bool:
    """Tables and no other text, with paperwork beside them or in the Hub's own formats."""
    data = [path for path in files if not is_paperwork(path) and inner_suffix(path) not in _PICTURES]
    if not data or not all(map(holds_rows, data)):
        return False
    return any(map(is_paperwork, files)) or any(inner_suffix(path) in (".parquet", ".arrow") for path in data)


def warn_of_joined_splits(folder: Path, files: list[Path], notes: Notes) -> None:
    splits = _splits_by_name(folder, files)
    if len(splits) > 1 and all(map(holds_rows, files)):
        notes.warn(
            f"{folder} seems to have the splits {list(splits)}, and all were read. Choose with split= (--split)."
        )


def repository_splits(folder: Path, files: list[Path]) -> Splits:
    """The splits that the card declares, or else those that the files' names suggest."""
    data = [path for path in files if not is_paperwork(path)]
    try:
        if declared := _declared_splits(folder, data):
            return declared
    except (KeyError, TypeError, AttributeError, NotImplementedError):
        raise CircuitsError(
            f"The configs in {shown(folder / 'README.md')} are not as the Hub describes. Name the data files instead."
        ) from None
    if any(map(holds_rows, data)):
        data = [path for path in data if inner_suffix(path) not in (".md", ".py", ".sh", ".ipynb", ".yaml")]
    return _splits_by_name(folder, data)


def _splits_by_name(folder: Path, data: list[Path]) -> Splits:
    splits: Splits = defaultdict(list)
    for path in data:
        words = set(re.split(r"[^a-z]+", str(path.relative_to(folder)).lower()))
        named = [split for split, names in _SPLIT_WORDS.items() if words & set(names.split("|"))]
        splits[named[0] if named else "train"].append(path)
    return splits


def _declared_splits(folder: Path, data: list[Path]) -> Splits:
    configs = [config for config in _card(folder).get("configs") or [] if isinstance(config, dict)]
    defaults = [config for config in configs if config.get("default") or config["config_name"] == "default"]
    if len(configs) > 1 and not defaults:
        names = some([repr(config["config_name"]) for config in configs])
        raise CircuitsError(
            f"{shown(folder)} holds several datasets: {names}. Name the folder or the files of one, "
            f"such as {quoted(folder / str(configs[0]['config_name']))}."
        )
    if not configs:
        return {}
    config = (defaults or configs)[0]
    base, entries = folder / config.get("data_dir", ""), config.get("data_files", "**/*")
    if not (isinstance(entries, list) and isinstance(entries[0], dict)):
        return _splits_by_name(folder, _matching(base, entries, data))
    return {str(entry["split"]): _matching(base, entry["path"], data) for entry in entries}


def _matching(base: Path, patterns: str | list[str], data: list[Path]) -> list[Path]:
    found: set[Path] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found.update(base.glob(re.sub(r"\*\*(?!/)", "**/*", pattern)))
    return [path for path in data if path in found]


def choose_split(splits: Splits, split: str | None, folder: Path, notes: Notes) -> list[Path]:
    """Splits are never joined, since that would train on the test set."""
    if not splits or list(splits) == [""]:
        return splits.get("", [])
    if split is None and len(splits) == 1:
        (name,) = splits
    else:
        name = split or "train"
    if name not in splits:
        raise CircuitsError(
            f"{shown(folder)} has no split {name!r}: it has {list(splits)}. Name one with split= (--split)."
        )
    if not splits[name]:
        raise CircuitsError(f"{shown(folder)} lacks the files of its split {name!r}. Download them.")
    if split is None and len(splits) > 1:
        others = [other for other in splits if other != name]
        notes.warn(f"Read the split {name!r} of {folder}, and skipped {others}. Choose with split= (--split).")
    return splits[name]
