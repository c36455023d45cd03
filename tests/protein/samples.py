"""Made-up proteins and files."""

import csv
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


def mutated(sequence, share, seed=0):
    """A copy in which exactly this share of the residues is changed."""
    draw, letters = random.Random(seed), list(sequence)
    for index in draw.sample(range(len(letters)), int(share * len(letters))):
        letters[index] = draw.choice(AMINO_ACIDS.replace(letters[index], ""))
    return "".join(letters)


def tiny_esm(folder="esm", max_residues=60):
    """Saves a random model that is built as ESM-2 is, and returns it with its tokenizer."""
    import torch
    from transformers import EsmConfig, EsmForMaskedLM, EsmTokenizer
    from transformers.models.esm.configuration_esm import get_default_vocab_list

    Path("vocab.txt").write_text("\n".join(get_default_vocab_list()))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind = {"position_embedding_type": "rotary", "token_dropout": True, "max_position_embeddings": max_residues + 4}
    torch.manual_seed(0)
    config = EsmConfig(vocab_size=33, pad_token_id=1, mask_token_id=32, initializer_range=0.3, **sizes, **kind)
    model, tokenizer = EsmForMaskedLM(config).eval(), EsmTokenizer("vocab.txt")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def read_csv(path, delimiter=","):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def ungapped(member):
    return member.upper().replace("-", "")


def write_fasta(path, sequences):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f">p{number}\n{sequence}\n" for number, sequence in enumerate(sequences)))
    return path


def sequences_of(sample, tokenizer=get_tokenizer()):  # noqa: B008
    return [text[1:] for text in tokenizer.decode(sample["input_ids"].tolist()).split("2")[:-1]]
