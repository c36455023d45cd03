"""The models, samples and batches that the benchmarks share. Only distilgpt2 needs a network."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from accel_trainer import Trainer
from accel_trainer.data.plan import plan_by_count, plan_by_real_tokens, plan_by_tokens
from accel_trainer.errors import DataError
from accel_trainer.protein import SAMPLE_PROTEINS, E1Collator, E1Config, E1ForMaskedLM, read_sequences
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
TEXT_MODELS = {"distilgpt2": "distilbert/distilgpt2", "gpt2-tiny": None}  # with their repos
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
        return _pad(samples, ESM_PAD, width)

    def count_tokens(self, batch: dict) -> int:
        return int(batch["attention_mask"].sum())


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

    def count_tokens(self, batch: dict) -> int:
        return sum(map(sum, batch["sequence_lengths"]))


class TextWorkload:
    """A causal language model on texts of natural lengths. The last third of each is its completion: the targets."""

    trainer = Trainer

    def __init__(self, name: str, texts: list[str], max_tokens: int) -> None:
        self._repo = TEXT_MODELS[name]
        self.tokenizer = _tokenizer(self._repo, texts)
        self.samples = []
        for ids in map(np.array, self.tokenizer(texts, truncation=True, max_length=max_tokens)["input_ids"]):
            is_prompt = np.arange(len(ids)) < max(2 * len(ids) // 3, 1)
            self.samples.append({"input_ids": ids, "labels": np.where(is_prompt, -100, ids)})
        self.lengths = np.array([len(sample["input_ids"]) for sample in self.samples])

    def build_model(self) -> nn.Module:
        from transformers import AutoModelForCausalLM, GPT2Config

        torch.manual_seed(0)
        if self._repo is None:
            sizes = {"vocab_size": len(self.tokenizer), "n_embd": 16, "n_layer": 1, "n_head": 2}
            plain = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
            model = AutoModelForCausalLM.from_config(GPT2Config(**sizes, **plain))
        else:
            model = AutoModelForCausalLM.from_pretrained(self._repo, dtype=torch.float32)
        model.loss_type = "ForCausalLM"  # or transformers' Trainer would count the targets without shifting them
        model.config.use_cache = False
        return model.train()

    def collate(self, samples: list[dict], width: int | None = None) -> dict[str, torch.Tensor]:
        return _pad(samples, self.tokenizer.eos_token_id, width)


def _tokenizer(repo: str | None, texts: list[str]) -> Any:
    """The model's own, or else one with a token for each word of the texts."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if repo is not None:
        return AutoTokenizer.from_pretrained(repo)
    words = Tokenizer(models.WordLevel(unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["<end>"], show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")


def _pad(samples: list[dict], pad_token: int, width: int | None) -> dict[str, torch.Tensor]:
    shape = len(samples), width or max(len(sample["input_ids"]) for sample in samples)
    fills = {"input_ids": pad_token, "labels": -100, "attention_mask": 0}
    batch = {key: np.full(shape, fill) for key, fill in fills.items()}
    for row, sample in enumerate(samples):
        for key, padded in batch.items():
            padded[row, : len(sample["input_ids"])] = sample.get(key, 1)
    return {key: torch.from_numpy(array) for key, array in batch.items()}


Workload = EsmWorkload | E1Workload | TextWorkload


class Samples(list):
    """A workload's samples, with the `lengths` from which the Trainer plans its batches."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload.samples)
        self.lengths = workload.lengths


def load_workload(
    model: str,
    data: Path | None,
    max_tokens: int,
    homologs: bool = False,
    samples: int | None = None,
    multiple: int = 1,
    with_longest: bool = False,
) -> Workload:
    """With `samples`, at most that many, in a number that `multiple` divides.

    The longest sample decides what fits in memory, but in a small set it would add more padding than it really does.
    """
    is_text = model in TEXT_MODELS
    items = _read_texts(data) if is_text else [record.sequence for record in read_sequences(data or SAMPLE_PROTEINS)]
    if samples is not None:
        items = _spread_over_lengths(items, samples, multiple, with_longest)
    if is_text:
        return TextWorkload(model, items, max_tokens)
    if model.startswith("e1"):
        return E1Workload(model, items, max_tokens, homologs)
    return EsmWorkload(model, items, max_tokens)


def _read_texts(file: Path | None) -> list[str]:
    """The paragraphs of a file, or of the manual that comes with Python. Headings and other short ones are left out."""
    from pydoc_data.topics import topics

    text = "\n\n".join(topics.values()) if file is None else file.read_text()
    return list(dict.fromkeys(" ".join(words) for part in text.split("\n\n") if len(words := part.split()) >= 20))


def _spread_over_lengths(items: list[str], count: int, multiple: int, with_longest: bool) -> list[str]:
    """Items at evenly spaced ranks of length, in the order in which they came."""
    count = min(count, len(items)) // multiple * multiple
    if not count:
        raise DataError(f"the data has {len(items)} samples, fewer than a batch of {multiple}; lower --batch-size")
    ranks = ((np.arange(count) + 0.5) * len(items) / count).astype(int)
    if with_longest:
        ranks[-1] = len(items) - 1
    return [items[index] for index in sorted(np.argsort([len(item) for item in items], kind="stable")[ranks])]


def useful_flops(workload: Workload, model: nn.Module, samples: Sequence[int]) -> float:
    """The matrix products of a forward and a backward pass over these samples, without their padding."""
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    tokens, pairs = int(workload.lengths[samples].sum()), int(workload.attended_pairs[samples].sum())
    return 6.0 * weights * tokens + 12.0 * workload.width * pairs


@dataclass
class Step:
    """One optimizer step's micro-batches, each padded to its longest row."""

    batches: list[Batch]

    @property
    def samples(self) -> Batch:
        return [index for batch in self.batches for index in batch]


def total_work(steps: list[Step], lengths: np.ndarray) -> np.ndarray:
    """The real tokens, and the tokens with their padding."""
    batches = [lengths[batch] for step in steps for batch in step.batches]
    return np.sum([(batch.sum(), len(batch) * batch.max()) for batch in batches], axis=0)


def random_steps(lengths: np.ndarray, batch_size: int) -> list[Step]:
    plan = plan_by_count(len(lengths), batch_size, seed=0)
    return [Step([plan[number]]) for number in range(len(plan))]


def matching_budget(lengths: np.ndarray, batch_size: int, packed: bool = False) -> int:
    """The token budget whose epoch has as many steps, and so as many real tokens a step, as batches of this size."""
    plan = plan_by_real_tokens if packed else plan_by_tokens

    def extra_steps(budget: int) -> int:
        return len(plan(lengths, budget, seed=0)) - math.ceil(len(lengths) / batch_size)

    enough = bisect_left(
        range(batch_size * int(lengths.max())), True, lo=2, key=lambda budget: extra_steps(budget) <= 0
    )
    # The count jumps where one more of the many rows that are cropped to the limit fits in.
    return min(enough, enough - 1, key=lambda budget: abs(extra_steps(budget)))


def budget_steps(lengths: np.ndarray, batch_size: int) -> list[Step]:
    """The epoch that the Trainer plans for `data.batch_tokens`."""
    plan = plan_by_tokens(lengths, matching_budget(lengths, batch_size), seed=0)
    return [Step([plan[number]]) for number in range(len(plan))]
