"""Every analysis that a report shows, run once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.nn.functional import pad

from tl_circuits.activations.head_scores import head_scores
from tl_circuits.activations.in_context import in_context_score
from tl_circuits.activations.patterns import attention
from tl_circuits.activations.probes import repeated_tokens
from tl_circuits.activations.scored import in_words, scored_predictions
from tl_circuits.core.corpus import Corpus
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.heads import Head
from tl_circuits.core.positions import Positions
from tl_circuits.core.progress import progress
from tl_circuits.core.vocabulary import Token
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.inputs import as_batch
from tl_circuits.host.provenance import provenance
from tl_circuits.host.support import read
from tl_circuits.interventions.sweep import ablation_sweep
from tl_circuits.paths.attention_terms import expand_attention
from tl_circuits.paths.importance import composition_importance, term_importance
from tl_circuits.paths.logits import expand_logits
from tl_circuits.results.base import Result
from tl_circuits.studies.bugs import skip_trigram_bugs
from tl_circuits.studies.fidelity import table_fidelity
from tl_circuits.studies.induction import induction_circuit, positivity_plane
from tl_circuits.weights.bigrams import bigrams
from tl_circuits.weights.composition import composition
from tl_circuits.weights.copying import copying_scores
from tl_circuits.weights.eigenvalues import ov_eigenvalues
from tl_circuits.weights.positions import position_preferences
from tl_circuits.weights.skip_trigrams import skip_trigrams
from tl_circuits.weights.subspaces import residual_subspaces

_SENTENCE = (
    "Captain Ashgrove opened the letter. It said that Captain Ashgrove must sail for Valdoria, for Valdoria burned."
)
_TOKENS = 16_000  # About how many of a corpus are measured on.
_SHOWN_TOKENS = 48
_SHOWN_HEADS = 16
_ROWS = 64  # How many of a task's rows its logits are expanded on.
_VOCABULARY = 4096
_BUG_TOKENS = 20_000  # With less text, hardly any triple is seen often enough to judge.


@dataclass(frozen=True)
class Survey:
    name: str
    shape: dict[str, Any]
    text: str
    results: dict[str, Result]
    refusals: dict[str, str]  # Why each missing result does not apply.


@analysis
def survey(
    model: Any, input: Any, origin: str, positions: Positions | None = None, start_token: Token | None = None
) -> Survey:
    """`origin` says in words what `input` is."""
    view = read(model).starting_with(start_token)
    start: dict[str, Any] = {"start_token": view.vocabulary.stated_start}
    large = len(view.heads.all()) > 2 * _SHOWN_HEADS or view.has_mlps
    batch = None if input is None else as_batch(view, input, min_length=2)
    if positions is not None and (batch is None or isinstance(input, Corpus)):
        raise CircuitsError("positions= needs an input of rows, such as the task's ids, to be positions of.")
    # On a task, the loss counts only where the answer is, and heads are judged by the task and not by a probe.
    was_taught_task = "task" in provenance(view.model).training and not isinstance(input, Corpus)
    is_task = positions is not None or was_taught_task
    scored = scored_predictions(view, batch, positions) if batch is not None and is_task else None
    results: dict[str, Any] = {}
    refusals: dict[str, str] = {}

    def text() -> Any:
        if batch is None:
            cause = "was trained on a task" if was_taught_task else "has no tokenizer to read text with"
            raise CircuitsError(f"This model {cause}. Pass token ids as the input.")
        stride = max(1, batch.tokens.numel() // (_TOKENS // 4 if large else _TOKENS))
        return batch[::stride] if isinstance(input, Corpus) else input

    def corpus() -> Corpus:
        if not isinstance(input, Corpus) or len(input) < _BUG_TOKENS:
            raise CircuitsError(f"Finding bugs takes a corpus of {_BUG_TOKENS:,} tokens or more. Give one with --text.")
        return input

    def excerpt() -> Any:
        if origin != "your text" and view.vocabulary.tokenizer is not None and not was_taught_task:
            return [view.vocabulary.start, *view.vocabulary.encode(_SENTENCE)][: view.n_ctx]
        tokens = as_batch(view, text())
        return tokens.tokens[0][tokens.real[0]][:_SHOWN_TOKENS]

    def shown_heads() -> list[Head]:
        circuit = results.get("induction_circuit")
        found = sorted(circuit.previous_token_heads + circuit.heads[:7]) if circuit else []
        return (found if large and found else view.heads.all())[:_SHOWN_HEADS]

    def probe() -> Any:
        return repeated_tokens(model, batch=1, length=max(1, min(16, (view.n_ctx - 1) // 2)), **start)

    def induction_head() -> Head:
        if not (circuit := results.get("induction_circuit")):
            raise CircuitsError("No induction head was found whose attention could be expanded.")
        return Head(*circuit.heads[0])

    def logit_paths() -> Result:
        order = 0 if view.has_mlps else None if view.heads.n_layers <= 2 else 2
        paths = expand_logits(model, excerpt() if batch is None or scored is None else batch[:_ROWS], max_order=order)
        paths = paths.by("head") if view.has_mlps else paths
        return paths if scored is None else paths._at(scored.mask[:_ROWS], scored.conventions)

    def fidelity() -> Result:
        if batch is None or scored is None:
            return table_fidelity(model, text())
        return table_fidelity(model, text(), positions=batch.as_given(pad(scored.mask, (0, 1))))

    def sweep() -> Result:
        if scored is None:
            return ablation_sweep(model, **start)
        return ablation_sweep(model, text(), loss_positions=positions)

    analyses: dict[str, Callable[[], Result]] = {
        "bigrams": lambda: bigrams(model, k=6),
        "skip_trigrams": lambda: skip_trigrams(
            model, n_sources=10 if large else 30, max_vocabulary=_VOCABULARY, **start
        ),
        "table_fidelity": fidelity,
        "skip_trigram_bugs": lambda: skip_trigram_bugs(
            model, corpus(), n_sources=20, max_tokens=_BUG_TOKENS, max_vocabulary=_VOCABULARY, **start
        ),
        "position_preferences": lambda: position_preferences(model, length=32),
        "ov_eigenvalues": lambda: ov_eigenvalues(model),
        "copying_scores": lambda: copying_scores(model, max_sources=128 if large else None),
        **{f"{kind.lower()}_composition": partial(composition, model, kind) for kind in "QKV"},
        "composition_importance": lambda: composition_importance(model, text(), positions=positions),
        "residual_subspaces": lambda: residual_subspaces(model),
        "induction_circuit": lambda: induction_circuit(model, **start),
        "induction_scores": lambda: head_scores(model, "induction", **start),
        "positivity_plane": lambda: positivity_plane(model, **start),
        "attention_terms": lambda: expand_attention(
            model, probe(), induction_head(), max_order=None if view.has_mlps else 1
        ),
        "attention_on_text": lambda: attention(model, excerpt(), heads=shown_heads()),
        "attention_on_repeats": lambda: attention(model, probe(), heads=shown_heads()),
        "ablation_sweep": sweep,
        "term_importance": lambda: term_importance(
            model, text(), split="layer" if view.heads.n_layers > 1 else None, positions=positions
        ),
        "logit_paths": logit_paths,
        "in_context_score": lambda: in_context_score(model, text(), positions=positions),
    }
    for name, compute in progress(analyses.items(), "Analysing"):
        try:
            results[name] = compute()
        except CircuitsError as error:
            refusals[name] = str(error)
    shape = {
        "layers": view.heads.n_layers,
        "heads a layer": view.heads.n_heads if view.heads.n_layers else 0,
        "width": view.d_model,
        "context": view.n_ctx,
        "vocabulary": view.vocabulary.size,
        "positions": view.positions,
        "MLPs": "yes" if view.has_mlps else "none",
    }
    if view.n_outputs != view.vocabulary.size:
        shape["output vocabulary"] = view.n_outputs
    if scored is not None:
        shape["positions that count"] = in_words(scored.mask)
    return Survey(view.name, shape, origin, results, refusals)
