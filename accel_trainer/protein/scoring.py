"""Zero-shot scores of variants from a masked protein language model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import torch

from accel_trainer.errors import ConfigError, DataError
from accel_trainer.protein.assays import read_wild_type
from accel_trainer.protein.contexts import Homologs, HomologSource
from accel_trainer.protein.encoders import (
    E1Encoding,
    Encoding,
    ModelSource,
    evaluating,
    open_model,
    overlapping_windows,
    to_model,
    token_batches,
)
from accel_trainer.protein.mutants import Mutant, apply_mutant, parse_mutants
from accel_trainer.protein.progress import Advance, no_progress
from accel_trainer.protein.reading import clean_protein

METHODS = "masked", "wild_type"


def score_variants(
    model: ModelSource,
    wild_type: str | PathLike[str],
    mutants: Iterable[str],
    method: str = "masked",
    homologs: HomologSource | None = None,
    offset: int = 1,
    *,
    contexts: int = 3,
    max_row_tokens: int = 4096,
    seed: int = 0,
    batch_tokens: int | None = None,
    tokenizer: Any = None,
) -> list[float]:
    """For each mutant, the sum over its substitutions of log p(new residue) - log p(old residue). Higher is fitter.

    `model` is E1 or a masked protein model of transformers, as an object, a folder or a Hub repo. A mutant is written
    as `A24G`, `A24G:K30R`, `Ala24Gly` or a whole sequence, and `offset` is the number of the wild type's first residue.

    "masked" masks a mutant's positions, with one forward pass for each set of positions. "wild_type" reads all
    probabilities from one pass over the unmasked wild type. E1 also takes `homologs`, as an alignment's path or a list
    of sequences; the scores are then averaged over `contexts` seeded draws that fill a row of `max_row_tokens`.
    """
    options = ScoringOptions(method, contexts, max_row_tokens, seed, batch_tokens)
    if isinstance(mutants, str):
        raise DataError("mutants must be a list; put the one mutant in a list")
    if isinstance(wild_type, PathLike) or (isinstance(wild_type, str) and re.search(r"\.[a-z][a-z0-9]+$", wild_type)):
        wild_type = read_wild_type(str(wild_type))
    wild_type, texts = clean_protein(wild_type, "the wild type"), list(mutants)
    places = [f"row {index + 1} (mutants[{index}])" for index in range(len(texts))]
    parsed = parse_mutants(wild_type, texts, offset, places)
    return Scan(*open_model(model, tokenizer), wild_type, parsed, homologs, options).run()


@dataclass
class ScoringOptions:
    method: str
    contexts: int
    max_row_tokens: int
    seed: int
    batch_tokens: int | None

    def __post_init__(self) -> None:
        method = {"wildtype": "wild_type", "wt": "wild_type"}.get(self.method, str(self.method).replace("-", "_"))
        if method not in METHODS:
            raise ConfigError(f"method is {self.method!r}; use {' or '.join(METHODS)}")
        if self.contexts < 1:
            raise ConfigError(f"contexts must be 1 or more, not {self.contexts}")
        self.method = method


class _View(NamedTuple):
    """What the model sees of the wild type: a window, with some positions masked."""

    start: int
    masked: tuple[int, ...]


class Scan:
    """The forward passes that score these mutants. Mutants that need the same view of the wild type share them."""

    def __init__(
        self,
        model: Any,
        encoding: Encoding,
        wild_type: str,
        mutants: Sequence[Mutant],
        homologs: HomologSource | None,
        options: ScoringOptions,
    ) -> None:
        self._model, self._encoding, self._options = model, encoding, options
        self._wild_type, self._mutants = wild_type, mutants
        self._width = min(len(wild_type), encoding.max_residues)
        if homologs is not None:
            if not isinstance(encoding, E1Encoding):
                raise ConfigError(
                    f"only E1 reads homologs; leave them out, or fine-tune {type(model).__name__} on them"
                )
            row_tokens = min(options.max_row_tokens, model.config.max_num_positions_global)
            # The query leaves at least half of the row to its homologs.
            self._width = min(self._width, max(row_tokens // 2 - encoding.boundary_length, 1))
        used = {letter for mutant in mutants for index, new in mutant.items() for letter in (wild_type[index], new)}
        if unknown := sorted(used - encoding.letters.keys()):
            raise DataError(f"the model has no token for {', '.join(unknown)}; remove the mutants from or to it")

        # For each view, the mutants that are read from it, and at which positions.
        self._readers: dict[_View, list[tuple[int, int]]] = defaultdict(list)
        self._tiles = overlapping_windows(len(wild_type), self._width)
        for number, mutant in enumerate(mutants):
            for index, view in self._views_of(sorted(mutant)).items():
                self._readers[view].append((number, index))
        self._contexts = {view.start: [""] for view in self._readers}
        if homologs is not None:
            family, limits = Homologs(homologs, wild_type), (row_tokens, model.config.max_num_sequences)
            for start in self._contexts:
                window = slice(start, start + self._width)
                self._contexts[start] = family.draw(window, options.contexts, options.seed, *limits)
        self.passes = [(view, context) for view in self._readers for context in self._contexts[view.start]]

    def _views_of(self, sites: list[int]) -> dict[int, _View]:
        """The view from which each site is read. Sites that are too far apart for one window get several."""
        if self._options.method == "wild_type":
            return {site: _View(next(tile.start for tile in self._tiles if site < tile.last), ()) for site in sites}
        views: dict[int, _View] = {}
        rest = sites
        while rest:
            group = [site for site in rest if site - rest[0] < self._width]
            centred = (group[0] + group[-1] + 1) // 2 - self._width // 2
            start = min(max(centred, group[-1] + 1 - self._width, 0), group[0], len(self._wild_type) - self._width)
            view = _View(start, tuple(site for site in sites if start <= site < start + self._width))
            views |= dict.fromkeys(group, view)
            rest = rest[len(group) :]
        return views

    def run(self, advance: Advance = no_progress) -> list[float]:
        encoding, scores = self._encoding, [0.0] * len(self._mutants)
        # Where the query starts in a row. Each homolog's comma stands for its boundary tokens.
        offsets = {text: len(text) + text.count(",") * (encoding.boundary_length - 1) for _, text in self.passes}
        lengths = [offsets[context] + self._width + encoding.boundary_length for _, context in self.passes]
        with evaluating(self._model):
            for indices in token_batches(lengths, self._model, self._options.batch_tokens):
                passes = [self.passes[index] for index in indices]
                inputs = encoding.inputs([context + self._query(view) for view, context in passes])
                logits = encoding.logits(self._model, to_model(inputs, self._model))
                reads = [
                    (row, offsets[context] + encoding.opening_length + site - view.start, number, site, view.start)
                    for row, (view, context) in enumerate(passes)
                    for number, site in self._readers[view]
                ]
                rows, places, numbers, sites, starts = map(list, zip(*reads, strict=True))
                new = [
                    encoding.letters[self._mutants[number][site]] for number, site in zip(numbers, sites, strict=True)
                ]
                old = [encoding.letters[self._wild_type[site]] for site in sites]
                # The softmax's normaliser is the same for both residues, so the difference of the logits is enough.
                differences = logits[rows, places, new].to(torch.float32) - logits[rows, places, old].to(torch.float32)
                for number, start, difference in zip(numbers, starts, differences.tolist(), strict=True):
                    scores[number] += difference / len(self._contexts[start])
                advance(len(passes))
        return scores

    def _query(self, view: _View) -> str:
        window = self._wild_type[view.start : view.start + self._width]
        return apply_mutant(window, {site - view.start: "?" for site in view.masked})
