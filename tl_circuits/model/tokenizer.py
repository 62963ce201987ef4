"""Tokenizers in the one form that every TransformerLens version accepts."""

import json
from pathlib import Path
from typing import Any, TypeAlias

from tl_circuits.core.errors import CircuitsError, first_line
from tl_circuits.model.library import Model, Tokenizer
from tl_circuits.model.provenance import provenance

START = "<|endoftext|>"
BUNDLED = Path(__file__).parent.parent / "bundled"
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")

TokenizerSource: TypeAlias = str | Path | Tokenizer | Model


def tokenizer_of(model: Model) -> Tokenizer | None:
    return provenance(model).tokenizer if model.tokenizer is None else model.tokenizer


def describe(tokenizer: Any) -> tuple[str, dict[str, str]]:
    """A tokenizer's definition as JSON, without the state that calls leave in it, and its special tokens."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise CircuitsError(
            f"Cannot use a {type(tokenizer).__name__} as a tokenizer. Pass a fast Hugging Face tokenizer, "
            "a model, or the name or folder of either."
        )
    definition = json.loads(backend.to_str()) | {"truncation": None, "padding": None, "post_processor": None}
    roles = {role: str(token) for role in _ROLES if (token := getattr(tokenizer, role, None)) is not None}
    return json.dumps(definition, separators=(",", ":")), roles


def assemble(definition: str, roles: dict[str, str]) -> Tokenizer:
    """The reverse of `describe`."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    start = roles.get("bos_token") or roles.get("eos_token") or START
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(definition),
        **{"bos_token": start, "eos_token": start, "pad_token": start, **roles},
        # Without these two, TransformerLens tries to reload the tokenizer by name.
        name_or_path="",
        add_bos_token=True,
        clean_up_tokenization_spaces=False,
    )


def own_tokenizer(source: TokenizerSource) -> Tokenizer:
    """A private copy, since TransformerLens alters the tokenizer that it is given.

    `source` is a tokenizer, a model, a `tokenizer.json`, a saved or bundled model, or a name on the Hub.
    """
    if isinstance(source, str | Path):
        return _named(source)
    if hasattr(source, "cfg"):
        source = tokenizer_of(source)
        if source is None:
            raise CircuitsError("That model has no tokenizer. Name one, or leave `tokenizer` out.")
    return assemble(*describe(source))


def _named(name: str | Path) -> Tokenizer:
    from transformers import AutoTokenizer

    path = next((p for p in (BUNDLED / name, Path(name).expanduser()) if p.exists()), None)
    try:
        if path and path.is_file():
            return assemble(path.read_text(encoding="utf-8-sig"), {})
        if path and (path / "tokenizer.json").exists() and not (path / "tokenizer_config.json").exists():
            roles = json.loads((path / "config.json").read_bytes()).get("special_tokens", {})
            return assemble((path / "tokenizer.json").read_text(encoding="utf-8"), roles)
        return assemble(*describe(AutoTokenizer.from_pretrained(str(path or name))))
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise CircuitsError(
            f"Cannot load the tokenizer {str(name)!r}: {first_line(error)} "
            "Give a tokenizer.json, a model's folder, or a name on the Hugging Face Hub."
        ) from error
