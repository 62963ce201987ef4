"""The text that a model is measured on when the user gives none. It is text that every user already has."""

import sysconfig
from pathlib import Path
from typing import NamedTuple

from tl_circuits.core.corpus import Corpus
from tl_circuits.inputs.corpora.reading import read_corpus
from tl_circuits.model.library import Model
from tl_circuits.model.provenance import provenance
from tl_circuits.training import code_recipe

_SAW_THE_LIBRARY = ("mini-0l", "mini-1l", "mini-2l")
_ONE_FILE_IN = 8  # Of the packages' files, which leaves about as much text as the standard library has.
_EXCERPT = 2000  # Characters. With short documents, any sample has many of each kind.
_ONE_EXCERPT_IN = 2  # That leaves about 45,000 tokens, which are few enough to be measured whole.


class DefaultText(NamedTuple):
    corpus: Corpus
    name: str


def _prose_and_code() -> list[str]:
    """The pages of Python's `help()`, and in turn with them, as many excerpts from its modules."""
    from pydoc_data.topics import topics  # It is large, and seldom needed.

    paragraphs = dict.fromkeys(paragraph for page in topics.values() for paragraph in page.split("\n\n"))
    # They are wrapped and indented for a terminal. One that ends in no full stop is a heading, a table or an example.
    manual = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs if paragraph.endswith("."))
    prose = [manual[start : start + _EXCERPT] for start in range(0, len(manual), _EXCERPT)]
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    sources = (path.read_text("utf-8") for path in modules)
    # A module's opening is mostly its docstring. Code takes about twice the tokens of as many characters of prose.
    code = [source[len(source) // 2 :][: _EXCERPT // 2] for source in sources if len(source) > _EXCERPT]
    return [
        document for pair in zip(prose[::_ONE_EXCERPT_IN], code[::_ONE_EXCERPT_IN], strict=False) for document in pair
    ]


def default_text(model: Model) -> DefaultText:
    """For a model that tl_circuits trained, code that it has not seen, or whose held-out part it has not."""
    known = provenance(model)
    if known.name in _SAW_THE_LIBRARY:
        files = code_recipe.source_files()[::_ONE_FILE_IN]
        return DefaultText(read_corpus(files, tokenizer=model), "the source of installed Python packages")
    if known.training:
        return DefaultText(read_corpus(tokenizer=model), "Python's standard library")
    return DefaultText(read_corpus(_prose_and_code(), tokenizer=model), "Python's manual and standard library")
