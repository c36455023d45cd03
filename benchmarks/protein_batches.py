"""Tokens a second through E1BatchPreparer on one core, beside a version that works token by token in Python."""

import argparse
import statistics
import time

import torch

from accel_trainer.protein import SAMPLE_PROTEINS, E1BatchPreparer, get_tokenizer, read_sequences

VOCAB = get_tokenizer().get_vocab()
PADDING = {"input_ids": 0, "sequence_ids": -1, "within_seq_position_ids": -1, "global_position_ids": -1, "labels": 0}


def per_token(rows):
    """The same batch, the obvious way."""
    encoded, contexts = [], []
    for row in rows:
        sequences = row.split(",")
        lists, context = {key: [] for key in PADDING}, []
        for number, sequence in enumerate(sequences):
            tokens = ["<bos>", "1", *sequence, "2", "<eos>"]
            ids = [VOCAB[token] for token in tokens]
            is_query = number == len(sequences) - 1
            start = len(lists["input_ids"])
            lists["input_ids"] += ids
            lists["sequence_ids"] += [number] * len(ids)
            lists["within_seq_position_ids"] += range(len(ids))
            lists["global_position_ids"] += range(start, start + len(ids))
            lists["labels"] += ids if is_query else [0] * len(ids)
            context += [] if is_query else tokens
        encoded.append(lists)
        contexts.append(context)
    batch = {
        key: torch.nn.utils.rnn.pad_sequence([torch.tensor(lists[key]) for lists in encoded], True, padding)
        for key, padding in PADDING.items()
    }
    return batch | {"context": ["".join(tokens) for tokens in contexts], "context_len": list(map(len, contexts))}


def seconds(prepare, rows, calls):
    start = time.process_time()
    for _ in range(calls):
        prepare(rows)
    return (time.process_time() - start) / calls


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=SAMPLE_PROTEINS, help="a file with 256 sequences or more")
    parser.add_argument("--quick", action="store_true", help="check that both agree, with one short round")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    proteins = [record.sequence for record in read_sequences(args.data)]
    cases = {
        "64 sequences": proteins[:64],
        "8 rows of 32": [",".join(proteins[start : start + 32]) for start in range(0, 256, 32)],
    }
    vectorised = E1BatchPreparer().get_batch_kwargs
    for name, rows in cases.items():
        ours, plain = vectorised(rows), per_token(rows)
        assert all(torch.equal(ours[key], plain[key]) for key in PADDING)
        assert (ours["context"], ours["context_len"]) == (plain["context"], plain["context_len"])
        tokens = int(ours["input_ids"].count_nonzero())
        rounds = [(seconds(vectorised, rows, 50), seconds(per_token, rows, 3)) for _ in range(1 if args.quick else 9)]
        fast, slow = (tokens / statistics.median(times) / 1e6 for times in zip(*rounds, strict=True))
        print(f"{name}: {fast:.1f} million tokens/s, per-token Python {slow:.2f} million, ratio {fast / slow:.0f}")


if __name__ == "__main__":
    main()
