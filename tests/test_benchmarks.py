"""The speed benchmarks in their quick mode: that they compare like with like, not how fast anything is."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from accel_trainer import Trainer, TrainerConfig, distributed, load_config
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


def test_throughput_writes_consistent_rows_and_ends_with_arguments_that_give_the_fastest(capsys):
    result = quick("throughput")
    assert result["versions"]["torch"] == torch.__version__
    assert result["hardware"]["processes"] == 1
    fixed, longest, packed, grouped, _, *tuned, homologs = rows = result["rows"]
    assert fixed["padding_share"] == pytest.approx(1 - fixed["tokens_per_step"] / (4 * 256))
    assert fixed["padding_share"] >= longest["padding_share"] > grouped["padding_share"] > packed["padding_share"] == 0
    assert fixed["tokens_per_step"] == longest["tokens_per_step"] == packed["tokens_per_step"]
    assert grouped["tokens_per_step"] == pytest.approx(longest["tokens_per_step"], 0.3) and grouped["batch_tokens"]
    assert [(row["batch_tokens"], row["micro_batch_tokens"]) for row in tuned] == [(1024, 512)] * 2
    for row in rows:
        assert row["real_tokens_per_s"]["median"] == pytest.approx(1000 * row["tokens_per_step"] / row["step_ms"])
        assert row["peak_memory_gb"] > 0
    best = max(rows[1:-1], key=lambda row: row["real_tokens_per_s"]["median"])
    assert list(result["fastest"].values()) == [best["arguments"], homologs["arguments"]]
    assert capsys.readouterr().out.split()[-7:] == homologs["arguments"].split()
    for row in rows[1:]:
        data = load_config(TrainerConfig, row["arguments"].split()).data
        assert (data.batch_tokens, data.pack) == (row["batch_tokens"], "packed" in row["batching"])
    assert len(Path("result.md").read_text().splitlines()) == 2 + len(rows)
    assert Path("result.png").read_bytes().startswith(b"\x89PNG")
    assert not list(Path().glob(".benchmark-*"))


def break_forward(setattr, errors):
    """Raise the first error for the fixed length, on proteins that are all shorter, and the others in later cases."""
    forward, (too_wide, *later) = E1ForMaskedLM.forward, errors

    def limited(self, input_ids, **batch):
        if input_ids.shape[1] == 256:
            raise too_wide
        if later and self._packing is not None:
            raise later.pop(0)
        return forward(self, input_ids, **batch)

    setattr(E1ForMaskedLM, "forward", limited)


@pytest.fixture
def short_proteins():
    Path("short.fasta").write_text("".join(f">{length}\n{'A' * length}\n" for length in range(10, 110)))


def test_a_failing_case_is_a_row_and_an_interrupted_sweep_keeps_its_rows(monkeypatch, short_proteins):
    break_forward(monkeypatch.setattr, [torch.OutOfMemoryError, RuntimeError("no compiler"), KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        quick("throughput", "--data", "short.fasta")
    rows = json.loads(Path("result.json").read_text())["rows"]
    assert [row.get("note") for row in rows] == ["out of memory", None, "failed: RuntimeError: no compiler", None]
    assert rows[3]["over_longest"] > 0
    assert all("--minutes" in row["note"] for row in quick("throughput", "--minutes", "0")["rows"])


def throughput_with_one_process_short_of_memory():
    if distributed.rank() == 1:
        break_forward(setattr, [torch.OutOfMemoryError])
    throughput = module("throughput")
    throughput.plot, throughput.tune = lambda *_: None, lambda *_: []  # tested above, and slow
    throughput.main(["--quick", "--out", "result.json", "--data", "short.fasta", "--batch-sizes", "2"])


def test_throughput_on_two_processes(short_proteins):
    run_processes(throughput_with_one_process_short_of_memory)
    result = json.loads(Path("result.json").read_text())
    fixed, longest, packed, *_ = result["rows"]
    assert result["hardware"]["processes"] == 2
    assert fixed["note"] == "out of memory"
    assert longest["padding_share"] > packed["padding_share"] == 0
    assert all(row["step_ms"] > 0 for row in result["rows"][1:])


def by_side(result):
    return {(row["trainer"], row["batches"]): row for row in result["rows"]}


def test_peers_given_the_same_batches_make_the_same_updates():
    rows = by_side(quick("peers"))
    moved = {side: row["weights_moved"] for side, row in rows.items()}
    assert len(rows) == 10
    assert moved["accel-trainer", "token_budget"] == pytest.approx(moved["PyTorch", "token_budget"], 1e-4)
    assert moved["accel-trainer", "random, packed"] == pytest.approx(moved["PyTorch", "random"], 1e-4)
    for trainer in ("transformers", "Lightning", "Accelerate"):
        assert moved[trainer, "random"] == pytest.approx(moved["PyTorch", "random"], 1e-4)
    for row in rows.values():
        assert row["weights_moved"] > 0 and row["real_tokens_per_s"]["median"] > 0 and row["peak_memory_gb"] > 0
        assert row["tokens_per_step"] == rows["PyTorch", "random"]["tokens_per_step"]


def test_trl_makes_the_same_updates_on_completions():
    pytest.importorskip("trl")
    rows = by_side(
        quick("peers", "--model", "gpt2-tiny", "--peers", "TRL", "transformers", "--batches", "sorted", "padding_free")
    )
    moved = {side: row["weights_moved"] for side, row in rows.items()}
    assert 0 < moved["TRL", "padding_free"] == pytest.approx(moved["accel-trainer", "random, packed"], 1e-4)
    assert moved["TRL", "sorted"] == pytest.approx(moved["transformers", "sorted"], 1e-4)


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


def test_a_small_set_has_the_lengths_of_the_whole_file_and_its_longest():
    whole, small = (
        module("workloads").load_workload("esm2-tiny", None, 4096, samples=count, with_longest=True)
        for count in (None, 100)
    )
    assert len(small.lengths) == 100 and small.lengths.max() == whole.lengths.max()
    assert small.lengths.mean() == pytest.approx(whole.lengths.mean(), 0.01)


def test_the_count_of_flops_agrees_with_torchs(esm):
    model, row = esm.build_model(), int(esm.lengths.argmax())
    model.set_attn_implementation("eager")  # plain matrix products, which the counter sees
    with FlopCounterMode(display=False) as counter:
        model(**esm.collate([esm.samples[row]])).loss.backward()
    assert module("workloads").useful_flops(esm, model, [row]) == pytest.approx(counter.get_total_flops(), 0.01)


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
