"""Chats, as messages or as the text that a model's own template makes of them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from tl_circuits.core.errors import CircuitsError, first_line
from tl_circuits.core.vocabulary import Vocabulary

Chat = Sequence[Mapping[str, str]]

_CONTENT = "\ue000"  # Stands for what a message says. No template has this character.
_USUAL_TURNS = (("user",), ("user", "assistant", "user"), ("system", "user"), ("user", "assistant"))


def is_chat(given: Any) -> bool:
    return isinstance(given, list | tuple) and len(given) > 0 and all(isinstance(item, Mapping) for item in given)


def has_template(vocabulary: Vocabulary) -> bool:
    return bool(getattr(vocabulary.tokenizer, "chat_template", None))


def _rendered(vocabulary: Vocabulary, chat: Chat) -> str:
    """It ends where the assistant speaks next: after its last message so far, or at the start of a new one."""
    is_begun = chat[-1]["role"] == "assistant"
    ending = {"continue_final_message": is_begun, "add_generation_prompt": not is_begun}
    return str(vocabulary.tokenizer.apply_chat_template(list(map(dict, chat)), tokenize=False, **ending))


def chat_ids(vocabulary: Vocabulary, chat: Chat, row: int) -> list[int]:
    if not all({"role", "content"} <= message.keys() for message in chat):
        raise CircuitsError(f"Row {row} is not a chat: each of its messages needs a 'role' and a 'content'.")
    if not has_template(vocabulary):
        raise CircuitsError(
            f"Row {row} is a chat, and this model has no chat template. Give its text, or load a chat model."
        )
    try:
        return vocabulary.encode(_rendered(vocabulary, chat))
    except (TemplateError, TypeError, ValueError) as error:
        raise CircuitsError(f"The model's chat template refuses row {row}: {first_line(error)}") from error


def _blank_chats(vocabulary: Vocabulary) -> list[str]:
    texts = []
    for roles in _USUAL_TURNS if has_template(vocabulary) else ():
        with suppress(TemplateError, TypeError, ValueError):  # Some templates allow no system message.
            texts.append(_rendered(vocabulary, [{"role": role, "content": _CONTENT} for role in roles]))
    return texts


def template_opening(vocabulary: Vocabulary) -> str:
    """The text with which every chat begins, or none if there is no template."""
    return os.path.commonprefix([text.partition(_CONTENT)[0] for text in _blank_chats(vocabulary)])


def template_parts(vocabulary: Vocabulary) -> set[str]:
    """The stretches that the template puts before, between and after the messages."""
    return {part for text in _blank_chats(vocabulary) for part in text.split(_CONTENT) if part.strip()}
