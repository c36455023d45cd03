"""E1 on long rows, on one CPU core: attention beside dense masks, and the memory of a training step."""

import argparse
import random
import resource
import statistics
import sys
import time

import torch
from torch.nn.functional import scaled_dot_product_attention

from accel_trainer.protein import E1Collator, E1ForMaskedLM
from accel_trainer.protein.attention import plan_attention


def homolog_batch(sequences, tokens_each):
    letters = random.Random(0)
    row = ",".join("".join(letters.choices("ACDEFGHIKLMNPQRSTVWY", k=tokens_each - 4)) for _ in range(sequences))
    return E1Collator()([row])


def planned(batch):
    return plan_attention(batch["sequence_ids"], batch["sequence_lengths"])


def dense(batch):
    def with_mask(mask):
        def attend(*qkv):
            return scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in qkv), mask)[0].transpose(0, 1)

        return attend

    queries, keys = batch["sequence_ids"][:, None, :, None], batch["sequence_ids"][:, None, None, :]
    return with_mask(queries == keys), with_mask(queries >= keys)


def three_layers(plan, batch, qkv):
    """Forward and backward through two local layers and a global one, planning included."""
    start = time.process_time()
    local, overall = plan(batch)
    outputs = [pattern(*qkv) for pattern in (local, local, overall)]
    gradients = torch.autograd.grad(sum(output.square().sum() for output in outputs), qkv)
    return time.process_time() - start, [*outputs, *gradients]


def compare_attention(tokens_each, rounds):
    batch = homolog_batch(16, tokens_each)
    qkv = [torch.randn(16 * tokens_each, 4, 32, requires_grad=True) for _ in range(3)]
    torch.testing.assert_close(
        three_layers(planned, batch, qkv)[1], three_layers(dense, batch, qkv)[1], atol=1e-3, rtol=1e-3
    )
    times = [[three_layers(plan, batch, qkv)[0] for plan in (planned, dense)] for _ in range(rounds)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(
        f"16 x {tokens_each} tokens: {ours * 1e3:.0f} ms, dense masks {theirs * 1e3:.0f} ms, ratio {theirs / ours:.1f}"
    )


def train_on_long_rows(lengths, checkpointing):
    """Shortest first, since the peak of a process only rises."""
    model = E1ForMaskedLM()
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        loss = model(**homolog_batch(length // 256, 256)).loss
        loss.backward()
        optimizer.step()
        assert loss.isfinite()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"a step on a row of {length:,} tokens: the process peaks at {peak / 1e9:.2f} GB")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gradient-checkpointing", action="store_true")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs and agrees")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    train_on_long_rows([512] if args.quick else [4096, 8192, 16_384], args.gradient_checkpointing)
    compare_attention(*((16, 1) if args.quick else (256, 5)))


if __name__ == "__main__":
    main()
