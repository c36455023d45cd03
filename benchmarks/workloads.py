"""The models, proteins and batches that the benchmarks share. Nothing here needs a network."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from accel_trainer import Trainer
from accel_trainer.data.plan import plan_by_count, plan_by_tokens
from accel_trainer.protein import E1Collator, E1Config, E1ForMaskedLM, read_sequences
from accel_trainer.protein.trainer import E1Trainer

# Layers, width and heads.
MODELS = {
    "e1-tiny": (3, 64, 2),
    "e1-8m": (6, 320, 5),
    "e1-35m": (10, 512, 8),
    "e1-150m": (20, 768, 12),
    "esm2-tiny": (1, 32, 2),
    "esm2-8m": (6, 320, 20),
    "esm2-35m": (12, 480, 20),
    "esm2-150m": (30, 640, 20),
}
ESM_RESIDUES = "LAGVSERTIDPKQNFYMHWCXBUZO"
ESM_START, ESM_PAD, ESM_END, ESM_UNKNOWN, ESM_FIRST_RESIDUE, ESM_MASK = 0, 1, 2, 3, 4, 32
E1_BOUNDARY, MOST_HOMOLOGS = 4, 15

Batch = list[int]


class EsmWorkload:
    """ESM-2 with random weights. Each protein is masked once, so that every side trains on the same targets."""

    trainer = Trainer

    def __init__(self, name: str, proteins: list[str], max_tokens: int) -> None:
        self.layers, self.width, self.heads = MODELS[name]
        self.max_tokens = max_tokens
        table = np.full(256, ESM_UNKNOWN)
        table[list(ESM_RESIDUES.encode())] = ESM_FIRST_RESIDUE + np.arange(len(ESM_RESIDUES))
        generator = np.random.default_rng(0)
        self.samples = []
        for protein in proteins:
            residues = table[np.frombuffer(protein[: max_tokens - 2].encode(), np.uint8)]
            ids = np.concatenate([[ESM_START], residues, [ESM_END]])
            targets = 1 + generator.permutation(len(residues))[: max(round(0.15 * len(residues)), 1)]
            labels = np.full_like(ids, -100)
            labels[targets], ids[targets] = ids[targets], ESM_MASK
            self.samples.append({"input_ids": ids, "labels": labels})
        self.lengths = np.array([len(sample["input_ids"]) for sample in self.samples])
        self.attended_pairs = self.layers * self.lengths**2

    def build_model(self) -> nn.Module:
        from transformers import EsmConfig, EsmForMaskedLM

        config = EsmConfig(
            vocab_size=33,
            pad_token_id=ESM_PAD,
            mask_token_id=ESM_MASK,
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            num_attention_heads=self.heads,
            intermediate_size=4 * self.width,
            position_embedding_type="rotary",
            token_dropout=True,
            emb_layer_norm_before=False,
            layer_norm_eps=1e-5,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
            attn_implementation="sdpa",
        )
        torch.manual_seed(0)
        model = EsmForMaskedLM(config)
        model.esm.contact_head.requires_grad_(False)  # it takes no part in the loss
        return model

    def collate(self, samples: list[dict], width: int | None = None) -> dict[str, torch.Tensor]:
        shape = len(samples), width or max(len(sample["input_ids"]) for sample in samples)
        batch = {"input_ids": np.full(shape, ESM_PAD), "labels": np.full(shape, -100)}
        for row, sample in enumerate(samples):
            for key, padded in batch.items():
                padded[row, : len(sample[key])] = sample[key]
        batch["attention_mask"] = (batch["input_ids"] != ESM_PAD).astype(np.int64)
        return {key: torch.from_numpy(array) for key, array in batch.items()}


class E1Workload:
    """E1 with random weights. Speed depends only on lengths, so proteins of like length stand in for homologs."""

    trainer = E1Trainer

    def __init__(self, name: str, proteins: list[str], max_tokens: int, homologs: bool = False) -> None:
        layers, self.width, heads = MODELS[name]
        self._config = E1Config(
            num_hidden_layers=layers,
            hidden_size=self.width,
            num_attention_heads=heads,
            intermediate_size=3 * self.width,
        )
        self.max_tokens = 2 * max_tokens if homologs else max_tokens
        proteins = sorted((protein[: max_tokens - E1_BOUNDARY] for protein in proteins), key=len)
        generator = np.random.default_rng(0)
        global_layers = layers // self._config.global_attention_every_n_layers
        self.samples, lengths, pairs = [], [], []
        for index, query in enumerate(proteins):
            wanted = generator.integers(1, MOST_HOMOLOGS + 1) if homologs else 0
            count = min(wanted, self.max_tokens // (len(query) + E1_BOUNDARY) - 1, index)
            row = proteins[index - count : index + 1]
            sizes = np.array([len(sequence) + E1_BOUNDARY for sequence in row])
            self.samples.append(",".join(row))
            lengths.append(sizes.sum())
            pairs.append((layers - global_layers) * (sizes @ sizes) + global_layers * (sizes @ sizes.cumsum()))
        self.lengths, self.attended_pairs = np.array(lengths), np.array(pairs)

    def build_model(self) -> nn.Module:
        torch.manual_seed(0)
        return E1ForMaskedLM(self._config)

    def collate(self, samples: list[str], width: int | None = None) -> dict:
        collator = E1Collator(pad_to_multiple_of=width)
        collator.set_epoch(0)
        return collator(samples)


Workload = EsmWorkload | E1Workload


def load_workload(model: str, data: Path, max_tokens: int, homologs: bool = False) -> Workload:
    proteins = [record.sequence for record in read_sequences(data)]
    if model.startswith("e1"):
        return E1Workload(model, proteins, max_tokens, homologs)
    return EsmWorkload(model, proteins, max_tokens)


def useful_flops(workload: Workload, model: nn.Module, samples: Batch) -> float:
    """The matrix products of a forward and a backward pass over these samples, without their padding."""
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    tokens, pairs = int(workload.lengths[samples].sum()), int(workload.attended_pairs[samples].sum())
    return 6.0 * weights * tokens + 12.0 * workload.width * pairs


@dataclass
class Step:
    """One optimizer step's micro-batches, each padded to `width`, or else to its longest row."""

    batches: list[Batch]
    width: int | None = None

    @property
    def samples(self) -> Batch:
        return [index for batch in self.batches for index in batch]

    def work(self, lengths: np.ndarray) -> np.ndarray:
        """Real tokens, padded tokens, and pairs of padded tokens, which is what attention costs."""
        shapes = np.array([(len(batch), self.width or lengths[batch].max()) for batch in self.batches])
        rows, widths = shapes.T
        return np.array([lengths[self.samples].sum(), rows @ widths, rows @ widths**2])


def total_work(steps: list[Step], lengths: np.ndarray) -> np.ndarray:
    return np.sum([step.work(lengths) for step in steps], axis=0)


def random_steps(lengths: np.ndarray, batch_size: int, width: int | None = None) -> list[Step]:
    plan = plan_by_count(len(lengths), batch_size, seed=0)
    return [Step([plan[number]], width) for number in range(len(plan))]


def matching_budget(lengths: np.ndarray, batch_size: int) -> int:
    """The token budget whose epoch has as many steps, and so as many real tokens a step, as batches of this size."""

    def extra_steps(budget: int) -> int:
        return len(plan_by_tokens(lengths, budget, seed=0)) - math.ceil(len(lengths) / batch_size)

    enough = bisect_left(
        range(batch_size * int(lengths.max())), True, lo=2, key=lambda budget: extra_steps(budget) <= 0
    )
    # The count jumps where one more of the many rows that are cropped to the limit fits in.
    return min(enough, enough - 1, key=lambda budget: abs(extra_steps(budget)))


def budget_steps(lengths: np.ndarray, batch_size: int) -> list[Step]:
    """The epoch that the Trainer plans for `data.batch_tokens`."""
    plan = plan_by_tokens(lengths, matching_budget(lengths, batch_size), seed=0)
    return [Step([plan[number]]) for number in range(len(plan))]


def typical_steps(epoch: list[Step], lengths: np.ndarray, count: int) -> tuple[list[Step], float]:
    """`count` steps whose mean work is nearest to the epoch's, and the largest relative gap. 0 takes them all.

    An epoch can take an hour on a CPU. Its first steps would mislead, because samplers that group by length start
    with the longest rows, and so would an epoch over a small part of the data, which leaves little to group.
    """
    if not 0 < count < len(epoch):
        return epoch, 0.0
    work = np.array([step.work(lengths) for step in epoch])
    generator = np.random.default_rng(0)
    draws = np.array([generator.choice(len(epoch), count, replace=False) for _ in range(5000)])
    gaps = np.abs(work[draws].mean(axis=1) / work.mean(axis=0) - 1).max(axis=1)
    return [epoch[number] for number in draws[gaps.argmin()]], float(gaps.min())
