"""A subclass's own loss: it may call the model's parts, and read any of the outputs."""

import copy
import logging
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from accel_trainer import Trainer
from accel_trainer.errors import DataError
from accel_trainer.optimization.model import as_own_loss, named_like
from tests.packing.models import PAD, call_of, flatten, pad, samples, tiny
from tests.packing.test_models import assert_same_step, warnings_in
from tests.packing.test_training import LENGTHS, job, left_padded_with_every_label, update
from tests.support.toys import records, relative_error


def inputs_of(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])


def from_backbone(model, call, batch):
    hidden = model.get_decoder()(**inputs_of(batch)).last_hidden_state
    return cross_entropy(model.lm_head(hidden), batch["labels"])


def from_unwrapped_model(model, call, batch):
    return model(**batch).loss


def from_logits(model, call, batch):
    return cross_entropy(call(**inputs_of(batch)).logits, batch["labels"])


def beside_the_models_loss(model, call, batch):
    return cross_entropy(call(**batch).logits, batch["labels"])


def with_padding_masked(model, call, batch):
    return from_logits(model, call, batch | {"labels": batch["labels"].masked_fill(batch["input_ids"] == PAD, -100)})


def mean_over_padding_too(model, call, batch):
    return call(**inputs_of(batch), output_hidden_states=True).hidden_states[1].mean(1).square().mean()


def normalized_by_hand(model, call, batch):
    logits = call(**inputs_of(batch)).logits
    return (logits / logits.norm(dim=-1, keepdim=True) * batch["attention_mask"][..., None]).mean()


def from_masked_hidden_states(model, call, batch):
    output = call(**batch, output_hidden_states=True)
    hidden = output.hidden_states[-1].mul_(batch["attention_mask"][..., None])
    return output.loss + model.lm_head(hidden).mean() + model.lm_head.weight.square().mean()


def from_hook(model, call, batch):
    seen = []
    with model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: seen.append(output)):
        return call(**batch).loss + seen[-1][:, 0].square().mean()


def numbered_mask(rows):
    batch = flatten(rows)
    return {"attention_mask": (batch.pop("position_ids") == 0).cumsum(1), **batch}


class Backbone(Trainer):
    def compute_loss(self, batch):
        return from_backbone(self.model, self.model, batch)


def padding_as_targets(rows):
    batch = pad(rows)
    return batch | {"labels": batch["input_ids"]}


def boundaries_as_targets(rows):
    return flatten(rows, separator_id=7)


def test_a_job_whose_loss_calls_the_backbone_keeps_packed_samples_apart(caplog):
    caplog.set_level(logging.INFO)
    found = job(
        "llama", True, flatten, Backbone, data={"micro_batch_size": 2}, train={"activation_checkpointing": True}
    )
    expected = job("llama", False)
    assert relative_error(update(found), update(expected)) < 1e-4
    assert found.evaluate()["loss"] == pytest.approx(expected.evaluate()["loss"], rel=1e-5)
    assert not warnings_in(caplog) and caplog.text.count("runs with those samples kept apart") == 1
    assert not any("_compiled_call_impl" in vars(part) for part in found.unwrapped_model.modules())


def test_packed_rows_stay_apart_in_a_reference_pass_of_train_step(caplog):
    class WithReference(Trainer):
        def train_step(self, batches):
            with torch.no_grad():
                reference = from_backbone(self.model, self.model, batches[0])
            super().train_step(batches)
            return {"reference": reference}

    found, expected = job("llama", False, flatten, WithReference), job("llama", False, pad, WithReference)
    assert relative_error(update(found), update(expected)) < 1e-4 and not warnings_in(caplog)
    assert records(found.run_dir)[0]["reference"] == pytest.approx(records(expected.run_dir)[0]["reference"], rel=1e-6)


@pytest.mark.parametrize(
    ("kind", "loss", "collate"),
    [("lora", from_backbone, flatten), ("gpt2", from_unwrapped_model, boundaries_as_targets)],
)
def test_packed_rows_stay_apart_in_calls_past_self_model(kind, loss, collate, caplog):
    model, batch = tiny(kind), collate(samples(LENGTHS))
    call = call_of(model, pack=False)
    with call.in_own_loss(batch):
        found = loss(model, call, batch)
    assert_same_step(model, found, model(**pad(samples(LENGTHS))).loss)
    assert torch.equal(call.as_counted(batch)["labels"][:, 1:], flatten(samples(LENGTHS))["labels"][:, 1:])
    assert not warnings_in(caplog)


def test_predictions_for_packed_rows_are_each_samples_own():
    rows = samples(LENGTHS)
    found, expected = (job("llama", False, collate).predict(rows)["logits"] for collate in (flatten, pad))
    assert [len(each) for each in found] == list(LENGTHS)
    for logits, padded in zip(found, expected, strict=True):
        torch.testing.assert_close(logits, padded[: len(logits)], atol=1e-4, rtol=1e-4)


def test_other_calls_in_a_loss_function_are_as_they_were():
    model, padded, flat = tiny("llama"), pad(samples(LENGTHS), "left"), flatten(samples(LENGTHS))

    def results(copied):
        generated = model.generate(**inputs_of(padded), max_new_tokens=2)
        return generated, model.model(**inputs_of(padded))[0], copied(**flat).logits

    expected = results(model)
    with call_of(model).in_own_loss(padded):
        found = results(copy.deepcopy(model))
    assert all(map(torch.equal, found, expected))


def test_packed_rows_that_no_call_shows_get_one_warning(caplog):
    model = tiny("llama", num_hidden_layers=1)
    models = [SimpleNamespace(packing=call_of(each, pack=False)) for each in (tiny("gpt2"), model)]
    for backbone, collate, warnings in (
        (model.model, flatten, 0),
        (model.model.forward, pad, 0),
        *[(model.model.forward, flatten, 1)] * 2,
    ):
        as_own_loss(lambda batch, backbone=backbone: backbone(**inputs_of(batch)), models)(collate(samples(LENGTHS)))
        assert len(warnings_in(caplog)) == warnings


def test_a_backbone_that_cannot_keep_samples_apart_is_refused():
    model, batch = tiny("convolutions"), flatten(samples(LENGTHS))
    with call_of(model, pack=False).in_own_loss(batch), pytest.raises(DataError, match="Lfm2Model cannot keep"):
        model.model(**inputs_of(batch))


def test_packing_without_effect_is_reported_with_the_true_padding(caplog):
    trainer = job("llama", True, trainer=Backbone, data={"batch_size": 7}, train={"max_epochs": 1})
    trainer.fit()
    [record] = [each for each in records(trainer.run_dir) if "padding_share" in each]
    assert record["padding_share"] == pytest.approx(1 - sum(LENGTHS) / (7 * max(LENGTHS)))
    (warning,) = warnings_in(caplog)
    assert "data.pack=true has no effect" in warning


@pytest.mark.parametrize(
    ("pack", "loss", "collate", "text"),
    [
        (True, from_logits, padding_as_targets, "targets at the padding"),
        (True, beside_the_models_loss, left_padded_with_every_label, "targets at the padding"),
        (False, from_backbone, boundaries_as_targets, "from the sample before it"),
        (True, with_padding_masked, padding_as_targets, None),
        (True, mean_over_padding_too, pad, "reads outputs"),
        (True, normalized_by_hand, pad, "not finite at the padding"),
        (True, from_masked_hidden_states, pad, None),
        (True, from_hook, pad, "forward hook"),
        (False, from_hook, pad, None),
        (False, from_logits, numbered_mask, "numbers several samples"),
    ],
)
def test_a_loss_that_reads_padding_or_crosses_samples_gets_one_warning(pack, loss, collate, text, caplog):
    model, batch = tiny("llama", num_hidden_layers=1), collate(samples(LENGTHS))
    call = call_of(model, pack)
    for is_training in True, True, False:
        with torch.set_grad_enabled(is_training), call.in_own_loss(batch):
            value = loss(model, call, batch)
        call.watch_result(value)
        if is_training:
            value.backward()
    assert [text in each for each in warnings_in(caplog)] == ([True] if text else [])


def test_without_gradients_the_labels_decide(caplog):
    model = tiny("llama")
    call = call_of(model)
    for collate, select, warnings in (
        (pad, inputs_of, 0),
        (padding_as_targets, dict, 0),
        (padding_as_targets, inputs_of, 1),
    ):
        batch = collate(samples(LENGTHS))
        with torch.no_grad(), call.in_own_loss(batch):
            call(**select(batch))
        assert len(warnings_in(caplog)) == warnings


def test_a_wrapped_loss_function_keeps_the_name_that_checkpoints_know():
    assert named_like(partial(cross_entropy, labels=None), lambda _: 0).__name__ == "cross_entropy"
    assert named_like(torch.nn.MSELoss(), lambda _: 0).__name__ == "MSELoss"
