"""Made-up proteins and files."""

import random
from pathlib import Path

from accel_trainer.protein import get_tokenizer

VECTORS = Path(__file__).parent / "vectors"
TINY = VECTORS / "e1_tiny"
AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"


def proteins(count, shortest=10, longest=40, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(AMINO_ACIDS, k=draw.randint(shortest, longest))) for _ in range(count)]


def family(count, width=30, seed=0):
    """A3M records, from near-copies of the first to distant ones, with gaps and insertions."""
    draw = random.Random(seed)
    members = proteins(1, width, width, seed)
    while len(members) < count:
        rate = draw.uniform(0.05, 0.7)
        columns = [draw.choice(AMINO_ACIDS + "---") if draw.random() < rate else own for own in members[0]]
        columns.insert(draw.randrange(width), draw.choice(["", "k", "gw"]))
        members.append("".join(columns))
    return members


def ungapped(member):
    return member.upper().replace("-", "")


def write_fasta(path, sequences):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f">p{number}\n{sequence}\n" for number, sequence in enumerate(sequences)))
    return path


def sequences_of(sample, tokenizer=get_tokenizer()):  # noqa: B008
    return [text[1:] for text in tokenizer.decode(sample["input_ids"].tolist()).split("2")[:-1]]
