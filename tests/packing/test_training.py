"""Whole jobs with data.pack=true, and with a collator that packs."""

from functools import partial

import pytest
import torch

from accel_trainer import Trainer
from accel_trainer.protein import E1Collator, E1ForMaskedLM
from accel_trainer.protein.trainer import E1Trainer
from tests.packing.models import PAD, call_of, flatten, gradient, pad, samples, tiny
from tests.protein.samples import TINY, proteins
from tests.support.fsdp import turn_on_fsdp2
from tests.support.processes import run_processes
from tests.support.standin import StepReads, on_standin
from tests.support.toys import SGD, At, relative_error, settings, trained, weights

LENGTHS = [23, 2, 9, 9, 30, 4, 17]  # the last batch has one sample, so one of two processes gets none
ROWS = ["MKVLAAGICLLSTQ", "ACDEFG,HIKMNPQRS,TVWY", *proteins(5)]


def job(kind, pack, collate=pad, trainer=Trainer, callbacks=(), model=None, **sections):
    config = settings(SGD, {"data": {"batch_size": 3, "pack": pack}}, **sections)
    if kind == "e1":
        model, data, collate = E1ForMaskedLM.from_pretrained(TINY), ROWS, E1Collator()
    else:
        model, data = model or tiny(kind), samples(LENGTHS)
    return trainer(model, data, data, config=config, collate_fn=collate, callbacks=list(callbacks))


def update(trainer):
    before = weights(trainer.unwrapped_model)
    return trained(trainer) - before


def test_a_packed_job_trains_evaluates_predicts_and_generates_like_a_padded_one():
    padded, packed = job("llama", False), job("llama", True, data={"micro_batch_tokens": 32})
    config = dict(vars(packed.unwrapped_model.config))
    assert relative_error(update(packed), update(padded)) < 1e-4
    assert packed.evaluate()["loss"] == pytest.approx(padded.evaluate()["loss"], rel=1e-5)
    found, expected = (trainer.predict(samples(LENGTHS))["logits"] for trainer in (packed, padded))
    for row, length in enumerate(LENGTHS):
        torch.testing.assert_close(found[row][:length], expected[row][:length], atol=1e-3, rtol=1e-3)
    prompt = {"inputs": torch.tensor([[5, 6, 7]]), "max_new_tokens": 4}
    assert torch.equal(packed.model.generate(**prompt), padded.model.generate(**prompt))
    assert vars(packed.unwrapped_model.config) == config


class OwnCall(Trainer):
    def compute_loss(self, batch):
        output = self.model(**batch)
        assert output.logits.shape[:2] == batch["input_ids"].shape
        return output.loss


def left_padded_with_every_label(rows):
    batch = pad(rows, "left")
    return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] == PAD, -100)}


@pytest.mark.parametrize("trainer", [Trainer, OwnCall])
def test_dropped_targets_do_not_count_in_a_micro_batchs_weight(trainer):
    def right_padded(rows):
        return pad([row | {"labels": row["input_ids"]} for row in rows])

    expected = job("llama", False, right_padded)
    found = job("llama", True, left_padded_with_every_label, trainer, data={"micro_batch_size": 2})
    assert relative_error(update(found), update(expected)) < 1e-4
    assert found.evaluate()["loss"] == pytest.approx(expected.evaluate()["loss"], rel=1e-5)


@pytest.mark.parametrize("kind", ["esm", "gpt2"])
def test_the_trainers_activation_checkpointing(kind):
    """ESM lists its embeddings among the layers to checkpoint, and packing scales those."""
    found = job(kind, True, train={"activation_checkpointing": True})
    assert relative_error(update(found), update(job(kind, False))) < 1e-4


def test_a_packed_job_with_dropout_resumes_to_the_same_bits():
    def run(folder, *stops):
        return trained(job("gpt2", True, model=tiny("gpt2", attn_pdrop=0.2), dir=folder, callbacks=[At(*stops)]))

    run("broken", 1)
    assert torch.equal(run("broken"), run("whole"))


CASES = [("llama", True, pad), ("gpt2", True, pad), ("esm", True, pad), ("e1", True, None), ("llama", False, flatten)]


def updates_on_two_processes():
    from accel_trainer.packing import loss

    loss.CHUNK_LOGITS_CPU = 200
    replicated = [update(job(*case)) for case in CASES]
    sharded = []
    for case in CASES:
        turn_on_fsdp2()  # anew, since Accelerate remembers the first model's class of layers
        sharded.append(update(job(*case)))
    return replicated, sharded


def test_ddp_and_fsdp2_give_the_padded_update_of_one_process():
    expected = [update(job(kind, False)) for kind, _, _ in CASES]
    for found in run_processes(updates_on_two_processes, timeout=280)[0]:
        assert max(relative_error(*pair) for pair in zip(found, expected, strict=True)) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "esm"])
def test_a_compiled_model_is_not_compiled_anew_for_each_batch(kind):
    model, graphs = tiny(kind, num_hidden_layers=1), []
    torch.compiler.reset()
    call = call_of(model, forward=torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward))
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for step in range(7):
            batch = pad(samples([3 + step, 20 - step, *LENGTHS[: 1 + step % 4]], seed=step))
            found = gradient(model, call.loss_only(**batch)["loss"])
            assert relative_error(found, gradient(model, model(**batch).loss)) < 1e-4
    torch.compiler.reset()
    assert len(graphs) == 2  # the whole model: for the first shape, and then for any


@on_standin
def test_a_packed_step_reads_nothing_from_the_device():
    make = partial(job, optimizer={"target": "torch.optim.AdamW", "params": {"lr": 0.01}}, precision="bf16")
    cases = [("llama", True, left_padded_with_every_label), ("esm", True), ("e1", True, None, E1Trainer), ("e1", True)]
    for case in [*cases, ("llama", False, flatten)]:
        steps = StepReads()
        make(*case, callbacks=[steps], data={"batch_size": 2, "shuffle": False}).fit()
        assert steps.during([3]) == {}, case
