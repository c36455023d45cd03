"""The speed benchmarks in their quick mode: that they compare like with like, not how fast anything is."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from accel_trainer import Trainer, distributed
from accel_trainer.protein import SAMPLE_PROTEINS, E1ForMaskedLM
from tests.support.processes import ROOT, run_processes


def module(name):
    """The scripts import their neighbours by bare name."""
    if str(ROOT / "benchmarks") not in sys.path:
        sys.path.append(str(ROOT / "benchmarks"))
    return importlib.import_module(name)


def quick(script, *args):
    module(script).main(["--quick", "--out", "result.json", *args])
    return json.loads(Path("result.json").read_text())


@pytest.fixture(scope="module")
def esm():
    return module("workloads").load_workload("esm2-tiny", SAMPLE_PROTEINS, 256)


def test_throughput_writes_consistent_rows_a_table_and_a_plot():
    result = quick("throughput")
    assert result["versions"]["torch"] == torch.__version__
    assert result["hardware"]["processes"] == 1
    assert [row["rows"] for row in result["rows"]] == ["single"] * 3 + ["homologs"] * 3
    for fixed, longest, budget in (result["rows"][:3], result["rows"][3:]):
        width = 256 if fixed["rows"] == "single" else 512
        assert fixed["padding_share"] == pytest.approx(1 - fixed["tokens_per_step"] / (fixed["batch_size"] * width))
        assert fixed["padding_share"] >= longest["padding_share"] > budget["padding_share"]
        assert fixed["tokens_per_step"] == longest["tokens_per_step"] == pytest.approx(budget["tokens_per_step"], 0.1)
    for row in result["rows"]:
        speed = row["real_tokens_per_s"]["median"]
        assert speed == pytest.approx(1000 * row["tokens_per_step"] / row["step_ms"])
        assert speed == pytest.approx(row["padded_tokens_per_s"] * (1 - row["padding_share"]))
        assert row["peak_memory_gb"] > 0
    assert len(Path("result.md").read_text().splitlines()) == 2 + 6
    assert Path("result.png").read_bytes().startswith(b"\x89PNG")
    assert not list(Path().glob(".benchmark-*"))


def limit_memory(setattr):
    """Too little for the fixed length, on proteins that are all shorter."""
    forward = E1ForMaskedLM.forward

    def limited(self, input_ids, **batch):
        if input_ids.shape[1] == 256:
            raise torch.OutOfMemoryError
        return forward(self, input_ids, **batch)

    setattr(E1ForMaskedLM, "forward", limited)


@pytest.fixture
def short_proteins():
    Path("short.fasta").write_text("".join(f">{length}\n{'A' * length}\n" for length in range(10, 110)))


def test_what_cannot_run_is_a_row(monkeypatch, short_proteins):
    limit_memory(monkeypatch.setattr)
    rows = quick("throughput", "--data", "short.fasta", "--precisions", "fp32", "fp16")["rows"]
    assert [row.get("note") for row in rows[:3]] == ["out of memory", None, None]
    assert rows[2]["over_longest"] > 0
    assert "fp16" in rows[3]["note"]
    assert all("--minutes" in row["note"] for row in quick("throughput", "--minutes", "0")["rows"])


def throughput_with_one_process_short_of_memory():
    if distributed.rank() == 1:
        limit_memory(setattr)
    module("throughput").main(["--quick", "--out", "result.json", "--data", "short.fasta", "--batch-sizes", "2"])


def test_throughput_on_two_processes(short_proteins):
    run_processes(throughput_with_one_process_short_of_memory)
    result = json.loads(Path("result.json").read_text())
    fixed, longest, budget = result["rows"]
    assert result["hardware"]["processes"] == 2
    assert fixed["note"] == "out of memory"
    assert longest["padding_share"] > budget["padding_share"] >= 0


def test_peers_given_the_same_batches_make_the_same_updates():
    rows = {(row["trainer"], row["batches"]): row for row in quick("peers")["rows"]}
    ours = rows["accel-trainer", "token budget"]
    assert len(rows) == 8
    assert ours["weights_moved"] == pytest.approx(rows["PyTorch", "token budget"]["weights_moved"], 1e-4)
    for trainer in ("transformers", "Lightning", "Accelerate"):
        assert rows[trainer, "random"]["weights_moved"] == pytest.approx(
            rows["PyTorch", "random"]["weights_moved"], 1e-4
        )
    for row in rows.values():
        assert row["weights_moved"] > 0
        assert row["tokens_per_step"] == pytest.approx(ours["tokens_per_step"], 0.05)
        assert row["real_tokens_per_s"]["median"] > 0


@pytest.mark.parametrize("strategy", ["group_by_length", "batch_rebalance"])
def test_the_epochs_planned_for_transformers_are_like_its_own(esm, strategy):
    import transformers

    peers, workloads = module("peers"), module("workloads")
    pieces = 4 if strategy == "batch_rebalance" else 1
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=8 // pieces, gradient_accumulation_steps=pieces, use_cpu=True
    )
    arguments.train_sampling_strategy = strategy
    trainer = transformers.Trainer(esm.build_model(), arguments, esm.collate, esm.samples)
    theirs = [batch["input_ids"].numel() for batch in trainer.get_train_dataloader()]
    ours = peers.rebalanced_steps(esm.lengths, 8, 4) if pieces > 1 else peers.grouped_steps(esm.lengths, 8)
    assert len(ours) * pieces == len(theirs)
    assert workloads.total_work(ours, esm.lengths)[1] == pytest.approx(sum(theirs), 0.005)


def test_the_epoch_planned_for_us_is_like_the_trainers_own(esm):
    workloads, shapes = module("workloads"), []

    class Watching(Trainer):
        def compute_loss(self, batch):
            shapes.append(batch["input_ids"].shape)
            return self.model(torch.ones(1)).sum()

    config = {"data": {"batch_tokens": workloads.matching_budget(esm.lengths, 32)}, "log": {"trackers": []}}
    Watching(torch.nn.Linear(1, 1), esm.samples, config=config, collate_fn=esm.collate).fit()
    planned = workloads.budget_steps(esm.lengths, 32)
    assert len(planned) == pytest.approx(len(esm.samples) / 32, abs=1) == pytest.approx(len(shapes), abs=1)
    assert workloads.total_work(planned, esm.lengths)[1] == pytest.approx(sum(map(np.prod, shapes)), 0.005)


def test_typical_steps_have_the_mean_work_of_their_epoch(esm):
    workloads = module("workloads")
    epoch = module("peers").grouped_steps(esm.lengths, 8)
    chosen, gap = workloads.typical_steps(epoch, esm.lengths, 4)
    means = [workloads.total_work(steps, esm.lengths) / len(steps) for steps in (chosen, epoch)]
    assert len(chosen) == 4
    assert np.abs(means[0] / means[1] - 1).max() == pytest.approx(gap)
    assert gap < 0.01


def test_the_count_of_flops_agrees_with_torchs(esm):
    model, row = esm.build_model(), int(esm.lengths.argmax())
    model.set_attn_implementation("eager")  # plain matrix products, which the counter sees
    with FlopCounterMode(display=False) as counter:
        model(**esm.collate([esm.samples[row]])).loss.backward()
    assert module("workloads").useful_flops(esm, model, [row]) == pytest.approx(counter.get_total_flops(), 0.01)


def test_peak_flops_are_known_only_for_listed_gpus():
    peak_flops = module("cases").peak_flops
    assert peak_flops("NVIDIA H100 PCIe", "bf16") < peak_flops("NVIDIA H100 80GB HBM3", "bf16") == 989e12
    assert peak_flops("NVIDIA H100 80GB HBM3", "fp32") == 67e12
    assert peak_flops("NVIDIA A10", "bf16") is None


def test_overhead_trains_the_same_weights_under_every_trainer():
    rows = quick("overhead")["rows"]
    assert len(rows) == 5
    for row in rows:
        assert row["weights_moved"] == pytest.approx(rows[0]["weights_moved"], 1e-4)
        assert row["weights_moved"] > 0
        assert row["step_ms"]["median"] > 0


def test_scaling_trains_the_same_weights_on_one_process_and_two():
    one, two = quick("scaling")["rows"]
    assert (one["processes"], two["processes"]) == (1, 2)
    assert 0 < one["weights_moved"] == pytest.approx(two["weights_moved"], 1e-3)
    assert two["speedup"]["median"] == two["real_tokens_per_s"]["median"] / one["real_tokens_per_s"]["median"]


def test_import_time_measures_a_new_interpreter():
    (row,) = quick("import_time")["rows"]
    assert row["library"] == "accel_trainer"
    assert row["modules"] > 0
    assert row["added_s"]["median"] > 0
