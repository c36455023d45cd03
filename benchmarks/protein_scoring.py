"""CPU time and Spearman of `score_variants` on a ProteinGym scan of single mutants, beside a plain batched loop."""

import argparse
import time

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from accel_trainer.protein import read_table, score_variants
from accel_trainer.protein.correlation import spearman


@torch.no_grad()
def plain_loop(model, tokenizer, wild_type, mutants, batch_size=16):
    ids, vocabulary = tokenizer(wild_type, return_tensors="pt")["input_ids"], tokenizer.get_vocab()
    log_p = {}
    for positions in torch.tensor(sorted({int(mutant[1:-1]) for mutant in mutants})).split(batch_size):
        rows, batch = torch.arange(len(positions)), ids.repeat(len(positions), 1)
        batch[rows, positions] = tokenizer.mask_token_id
        log_p |= zip(positions.tolist(), model(batch).logits[rows, positions].log_softmax(-1).tolist(), strict=True)
    return [
        log_p[int(text[1:-1])][vocabulary[text[-1]]] - log_p[int(text[1:-1])][vocabulary[text[0]]] for text in mutants
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", help="a table with mutant, mutated_sequence and DMS_score")
    parser.add_argument("--model", default="facebook/esm2_t6_8M_UR50D")
    arguments = parser.parse_args()
    rows = read_table(arguments.scan, ["dms_score"])
    mutants, first = [row["mutant"] for row in rows], rows[0]
    position = int(first["mutant"][1:-1])
    wild_type = first["sequence"][: position - 1] + first["mutant"][0] + first["sequence"][position:]
    model = AutoModelForMaskedLM.from_pretrained(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    for name, score in {
        "plain loop": lambda: plain_loop(model, tokenizer, wild_type, mutants),
        "masked": lambda: score_variants(model, wild_type, mutants, tokenizer=tokenizer),
        "wild_type": lambda: score_variants(model, wild_type, mutants, "wild_type", tokenizer=tokenizer),
    }.items():
        started = time.process_time()
        correlation = spearman(score(), [row["dms_score"] for row in rows])
        print(f"{name}: Spearman {correlation:.3f} in {time.process_time() - started:.1f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
