"""Mutants as people write them, checked against the wild type."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from accel_trainer.errors import DataError

# Each changed residue's index in the wild type, from 0, and its new letter.
Mutant = dict[int, str]

MUTANT_COLUMNS = [
    *("mutant", "mutants", "mutation", "mutations", "variant", "variants", "substitution", "substitutions"),
    *("aa_substitutions", "hgvs_pro", "hgvs_p", "hgvsp", "protein_change", "aa_change"),
]
_CODES = (
    "AlaA ArgR AsnN AspD CysC GlnQ GluE GlyG HisH IleI LeuL LysK MetM PheF ProP SerS ThrT TrpW TyrY ValV SecU PylO XaaX"
)
_LETTERS = {entry[:3].upper(): entry[3] for entry in _CODES.split()}
_RESIDUE = "|".join([*_LETTERS, "[A-Z]"])
_SEPARATOR = r"(?:[\s:;,/+|&_.-]|AND\b)*"
# A letter straight after the new residue must be the start of the next substitution, as in A24GK30R.
_SUBSTITUTION = re.compile(
    rf"(?:P\.\s*)?({_RESIDUE})\s*(-?[0-9]{{1,9}})\s*(?:>|->|→)?\s*({_RESIDUE}|=)"
    rf"(?=$|[^A-Z0-9]|(?:{_RESIDUE})-?[0-9]){_SEPARATOR}"
)
_WILD_TYPE_NAMES = re.compile(r"_?WT|WILD[ _-]?TYPE|PARENT|REF(ERENCE)?|_SY|(P\.)?=")
_UNSUPPORTED = {
    "a frameshift": r"FS",
    "a deletion-insertion": r"DELINS",
    "a deletion": r"DEL|[Δ∆]|[A-Z][0-9]+[-_](?![A-Z0-9])",
    "an insertion": r"INS|DUP|EXT|(^|[\s:;,/+])[-_][0-9]+[A-Z]",
    "a stop codon": r"\*|[0-9](TER|STOP)",
}


class Substitution(NamedTuple):
    old: str
    number: int
    new: str


def is_wild_type_name(text: str) -> bool:
    return bool(_WILD_TYPE_NAMES.fullmatch(text.strip().upper()))


def is_whole_sequence(text: str) -> bool:
    return not is_wild_type_name(text) and bool(re.fullmatch(r"[A-Za-z\s*.-]+", text))


def parse_substitutions(text: str, place: str) -> list[Substitution]:
    """Those in `A24G`, `A24G:K30R`, `p.[Ala24Gly;Lys30Arg]` and the like. `WT` has none."""
    # HGVS puts an accession before "p.", and brackets around several changes. Python prints lists with quotes.
    rest = re.sub(r"[()\[\]'\"]", "", re.sub(r"^\S+:(?=p\.)", "", text.strip())).upper().strip()
    if is_wild_type_name(rest):
        return []
    if not rest:
        raise DataError(f"{place} is empty; write WT for the wild type")
    whole, found = rest, []
    while match := _SUBSTITUTION.match(rest):
        old, new = (_LETTERS.get(code, code) for code in (match[1], match[3]))
        found.append(Substitution(old, int(match[2]), old if new == "=" else new))
        rest = rest[match.end() :]
    if not rest:
        return found
    kind = next((kind for kind, pattern in _UNSUPPORTED.items() if re.search(pattern, whole)), None)
    if kind is None and re.fullmatch(r"([A-Z])[0-9]+(\1[A-Z]+|[A-Z]+\1)", rest):
        kind = "an insertion"
    if kind:
        raise DataError(f"{place}: {text[:60]!r} is {kind}, and only substitutions are supported; remove it")
    raise DataError(f"{place}: {text[:60]!r} is not a mutant; write A24G, A24G:K30R, Ala24Gly or a whole sequence")


def parse_mutants(wild_type: str, texts: Sequence[str], offset: int, places: Sequence[str]) -> list[Mutant]:
    """`offset` is the number of the wild type's first residue. `places` names the mutants in error messages."""
    parsed: list[Mutant | list[Substitution]] = []
    for text, place in zip(texts, places, strict=True):
        if not isinstance(text, str):
            raise DataError(f"{place} must be a string such as 'A24G', not {type(text).__name__}")
        parsed.append(
            _differences(wild_type, text, place) if is_whole_sequence(text) else parse_substitutions(text, place)
        )
    mutants = []
    for each, text, place in zip(parsed, texts, places, strict=True):
        if isinstance(each, list):
            if problem := _mismatch(wild_type, each, offset):
                everything = (one for other in parsed if isinstance(other, list) for one in other)
                raise DataError(f"{place}: {text[:60]!r} {problem}; {_suggest_offset(wild_type, everything, offset)}")
            if len({(one.number, one.new) for one in each}) > len({one.number for one in each}):
                raise DataError(f"{place}: {text[:60]!r} gives one position two new residues; give each its own row")
            each = {one.number - offset: one.new for one in each if one.new != one.old}
        if "X" in each.values():
            raise DataError(f"{place}: {text[:60]!r} changes a residue to X, an unknown residue or a stop; remove it")
        mutants.append(each)
    return mutants


def has_old_residues(sequence: str, changes: Sequence[Substitution], offset: int) -> bool:
    return all(0 <= number - offset < len(sequence) and sequence[number - offset] == old for old, number, _ in changes)


def has_new_residues(sequence: str, changes: Sequence[Substitution], offset: int) -> bool:
    return has_old_residues(sequence, [Substitution(new, number, old) for old, number, new in changes], offset)


def count_sequence_kinds(sequences: Iterable[str], texts: Iterable[str], offset: int) -> Counter[str]:
    """How many sequences are the "wild type" of the substitutions beside them, how many the "mutant", and "neither"."""
    kinds: Counter[str] = Counter()
    for sequence, text in zip(sequences, texts, strict=True):
        with suppress(DataError):
            if changes := [one for one in parse_substitutions(text, "") if one.old != one.new]:
                letters = re.sub("[^A-Z]", "", sequence.upper())
                if has_old_residues(letters, changes, offset):
                    kinds["wild type"] += 1
                else:
                    kinds["mutant" if has_new_residues(letters, changes, offset) else "neither"] += 1
    return kinds


def apply_mutant(wild_type: str, mutant: Mutant) -> str:
    letters = list(wild_type)
    for index, new in mutant.items():
        letters[index] = new
    return "".join(letters)


def _differences(wild_type: str, text: str, place: str) -> Mutant:
    sequence = re.sub(r"[\s.-]", "", text.upper()).removesuffix("*")
    if "*" in sequence:
        raise DataError(f"{place}: the sequence has a stop codon, and only substitutions are supported; remove it")
    if len(sequence) != len(wild_type):
        kind = "an insertion" if len(sequence) > len(wild_type) else "a deletion"
        raise DataError(
            f"{place}: {text[:20]!r} is read as a sequence of {len(sequence)} residues, and the wild type has "
            f"{len(wild_type)}. That is {kind}, and only substitutions are supported; remove it"
        )
    return {index: new for index, (old, new) in enumerate(zip(wild_type, sequence, strict=True)) if old != new}


def _mismatch(wild_type: str, substitutions: list[Substitution], offset: int) -> str | None:
    for old, number, _ in substitutions:
        if not 0 <= number - offset < len(wild_type):
            start, last = wild_type[:12] + "..." * (len(wild_type) > 12), offset + len(wild_type) - 1
            return f"is outside the wild type {start}, whose residues are numbered {offset} to {last}"
        if (actual := wild_type[number - offset]) != old:
            return f"expects {old} at position {number}, but the wild type has {actual}"
    return None


def _suggest_offset(wild_type: str, substitutions: Iterable[Substitution], offset: int) -> str:
    sites = {(old, number) for old, number, _ in substitutions}
    indices = {old: [index for index, letter in enumerate(wild_type) if letter == old] for old in dict(sites)}
    fits = Counter(number - index for old, number in sites for index in indices[old])
    ranked = sorted(fits, key=lambda each: (-fits[each], abs(each - offset), each))
    if perfect := [f"offset={each}" for each in ranked if fits[each] == len(sites)]:
        return f"{' or '.join(perfect[:3])} would fit all the mutants"
    if ranked and ranked[0] != offset and fits[ranked[0]] > len(sites) / 2:
        return f"offset={ranked[0]} would fit {fits[ranked[0]]} of the {len(sites)} mutated sites, and none fits all"
    if fits[offset] > len(sites) / 2:
        return f"the offset fits {fits[offset]} of the {len(sites)} mutated sites, so check this mutant"
    return "no offset fits all the mutants, so check the wild type"
