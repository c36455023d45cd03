"""Text that parses as a protein, but probably is something else."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from accel_trainer.protein.tables import Header

MUTANT_SEQUENCE_COLUMNS = [
    f"{word}_{ending}" for word in ("mutated", "mutant", "variant", "mut") for ending in ("sequence", "seq")
]
_PLACEHOLDER_WORDS = re.compile(
    rb"(?i:wt|wild[ -]?type|tb[acd]|n\.?[ad]\.?|nan|none|null|unknown|missing|empty|blank|pending|control|parent|"
    rb"reference|failed|x{1,4}|(not|no|see|same|to be|sequence) [a-z ]+)"
)
# A capitalised word, or lower-case words of unequal lengths. A sequence with spaces comes in blocks of 10 or 5.
_PROSE = re.compile(rb"[A-Z][a-z]{2,}( [A-Za-z]+)*|(?![a-z]{5} |[a-z]{10} )[a-z]{2,}( [a-z]{2,})+")
_NOTE = re.compile(r"[A-Z]{5}\*?\s+[A-Z]?[a-z]{2}|[a-z]{2}\s+[A-Z]{5}")
MAX_PLACEHOLDER_BYTES = 40


def is_placeholder(text: bytes) -> bool:
    """Whether this is a note such as `WT` or `not determined`. Many of those could be peptides, so it is no error."""
    return bool(_PLACEHOLDER_WORDS.fullmatch(text) or _PROSE.fullmatch(text))


def has_note(cell: str) -> bool:
    """Whether a word in lower case stands apart from an upper-case sequence, as in `MKTAYIAK truncated`."""
    return not cell.isalpha() and bool(_NOTE.search(cell))


class LostHeader(NamedTuple):
    lines_in: int
    text: str
    certain: bool


def find_lost_header(body: bytes, aligned: bool) -> LostHeader | None:
    """A line of a FASTA record that is unlike the record's other lines, as a header without its '>' would be."""
    lines = [(number, line.strip()) for number, line in enumerate(body.split(b"\n"))]
    lines = [(number, line) for number, line in lines if line and not line.startswith((b"#", b";", b"!"))]
    odd = [index for index, (_, line) in enumerate(lines) if not re.fullmatch(rb"[A-Z.*-]+|[a-z.*-]{30,}", line)]
    numbered = sum(bool(re.search(rb"\d", line)) for _, line in lines)
    for index in odd:
        # A header has a plain sequence line below it, and is not one of many lines in the same style.
        if index + 1 == len(lines) or index + 1 in odd or index - 1 in odd:
            continue
        number, line = lines[index]
        has_name = re.search(rb"[A-Za-z]\.?\d", line) and (numbered == len(odd) or b" " in line)
        has_words = re.search(rb"[a-z]{2}", line) and b" " in line
        is_short = len(line) < len(lines[index + 1][1])
        if (has_name and is_short) or has_words:
            return LostHeader(number, line.decode(errors="replace"), certain=True)
        if has_name or (re.search(rb"[A-Z] +[A-Z]", line) and index) or (is_short and not aligned and line.isalpha()):
            return LostHeader(number, line.decode(errors="replace"), certain=False)
    return None


def find_mutant_column(header: Header, rows: Sequence[dict[str, str]]) -> str | None:
    """The column of mutated sequences, in a table whose sequence column repeats the wild type."""
    from rapidfuzz.distance import Levenshtein

    own = [row[header.sequence_column].upper() for row in rows]
    names = [name for name in header.names if name and name != header.sequence_column]
    for name in sorted(names, key=lambda name: name not in MUTANT_SEQUENCE_COLUMNS):
        other = [row[name].upper() for row in rows]
        if len(set(other)) > len(set(own)):
            pairs = zip(own, other, strict=True)
            similar = sum(b.isalpha() and Levenshtein.normalized_similarity(a, b) > 0.5 for a, b in pairs)
            if similar > len(rows) / 2:
                return name
    return None
