"""A packed call gives the padded call's result on transformers' models, or the model is refused."""

import logging
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from accel_trainer.errors import ConfigError, DataError
from accel_trainer.packing import loss as loss_module
from tests.packing.models import MODELS, PAD, VOCABULARY, call_of, flatten, gradient, pad, samples, tiny
from tests.support.toys import Tagger, relative_error

LENGTHS = [23, 2, 9, 9, 30]
SERVED = [*(kind for kind in MODELS if kind not in ("classifier", "bloom", "falcon", "convolutions")), "lora"]


def build(kind, **options):
    return tiny(kind, **({"attn_implementation": "eager"} if kind == "gemma2" else {}), **options)


def assert_same_step(model, found, expected):
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient(model, found), gradient(model, expected)) < 1e-4


def enable_checkpointing(model, reentrant):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # later releases have another name for it
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING and "accel" in each.name]


class Shapes(TorchDispatchMode):
    """Notes the shape of every tensor that is made."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.accel_trainer.linear_cross_entropy.default:
            with self:  # to look inside
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        result = function(*args, **(kwargs or {}))
        self.seen |= {
            each.shape for each in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(each)
        }
        return result


@pytest.mark.parametrize("kind", SERVED)
def test_outputs_loss_and_gradient_are_the_padded_ones(kind, caplog):
    model = build(kind)
    call = call_of(model)
    for side in ("right", "left"):
        batch = pad(samples(LENGTHS), side)
        real = batch["attention_mask"].bool()
        packed, padded = call(**batch, output_hidden_states=True), model(**batch, output_hidden_states=True)
        assert type(packed) is type(padded)
        torch.testing.assert_close(packed.logits[real], padded.logits[real], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(packed.hidden_states[1][real], padded.hidden_states[1][real], atol=1e-4, rtol=1e-4)
        assert not packed.logits[~real].any()
        assert_same_step(model, packed.loss, padded.loss)
        assert_same_step(model, call.loss_only(**batch)["loss"], model(**batch).loss)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "granite", "gpt2", "bert", "lora"])
def test_only_a_few_targets_have_logits_at_a_time_and_no_mask_is_square(kind, monkeypatch):
    monkeypatch.setattr(loss_module, "CHUNK_LOGITS_CPU", 7 * VOCABULARY)
    model, batch = build(kind), pad(samples(LENGTHS))
    call = call_of(model)
    with torch.no_grad():
        evaluated = call.loss_only(**batch)["loss"]
    with Shapes() as shapes:
        output = call.loss_only(**batch)
        found = gradient(model, 3 * output["loss"])
    expected = model(**batch).loss
    assert output["weight"] == (batch["labels"] != -100).sum()
    assert evaluated.item() == pytest.approx(expected.item(), rel=1e-5) == output["loss"].item()
    assert relative_error(found, gradient(model, 3 * expected)) < 1e-4
    weights = {shape for each in model.parameters() for shape in (each.shape, each.shape[::-1])}
    flat_gradient = {(each.numel(),) for each in model.parameters()}
    logits = [shape for shape in shapes.seen - weights - flat_gradient if shape[-1:] == (VOCABULARY,)]
    assert 0 < max(shape.numel() for shape in logits) <= 7 * VOCABULARY
    assert not any(list(shape).count(sum(LENGTHS)) > 1 for shape in shapes.seen)


def test_the_output_layer_of_esm_runs_only_at_the_targets():
    model, batch, rows = tiny("esm"), pad(samples(LENGTHS)), []
    call = call_of(model)
    call.loss_only(**batch)
    model.lm_head.decoder.register_forward_hook(lambda layer, inputs, output: rows.append(output.shape[1]))
    assert call.loss_only(**batch)["weight"] == rows[0] == (batch["labels"] != -100).sum()


@pytest.mark.parametrize(
    ("kind", "layer"), [("esm", "esm.encoder.layer.1.output.dense"), ("gpt2", "transformer.h.1.mlp.c_proj")]
)
def test_the_last_feed_forward_layer_runs_only_at_the_targets_unless_it_is_checkpointed(kind, layer):
    model, batch, rows = tiny(kind, use_cache=False), pad(samples(LENGTHS)), []
    batch["labels"][1] = -100  # a sample without targets
    call, expected = call_of(model), gradient(model, model(**batch).loss)
    model.get_submodule(layer).register_forward_hook(lambda layer, inputs, output: rows.append(output.shape[1]))
    assert relative_error(gradient(model, call.loss_only(**batch)["loss"]), expected) < 1e-4
    assert rows[-1] == (batch["labels"] != -100).sum()
    enable_checkpointing(model, reentrant=False)
    assert relative_error(gradient(model, call.loss_only(**batch)["loss"]), expected) < 1e-4
    assert rows[-1] == sum(LENGTHS)


def test_a_loss_of_the_users_own_is_kept():
    def smoothed(logits, labels, **_):
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1)

    model, batch = tiny("llama"), pad(samples(LENGTHS))
    model.loss_function = smoothed
    assert_same_step(model, call_of(model).loss_only(**batch)["loss"], model(**batch).loss)


def test_targets_predicted_from_padding_are_dropped_and_the_log_says_so(caplog):
    caplog.set_level(logging.INFO)
    model, batch = tiny("gpt2"), pad(samples(LENGTHS), "left")
    batch["labels"] = batch["input_ids"].masked_fill(batch["input_ids"] == PAD, -100)
    before, kept = batch["labels"].clone(), batch["labels"].clone()
    kept[:, 1:][batch["attention_mask"][:, :-1] == 0] = -100
    call = call_of(model)
    assert call.loss_only(**batch)["weight"] == sum(LENGTHS) - len(LENGTHS)
    assert_same_step(model, call.loss_only(**batch)["loss"], model(**batch | {"labels": kept}).loss)
    assert_same_step(model, call(**batch).loss, model(**batch | {"labels": kept}).loss)
    assert torch.equal(call.as_counted(batch)["labels"], kept) and torch.equal(batch["labels"], before)
    assert caplog.text.count("predicted from padding are dropped") == 1


def test_a_padding_token_that_a_real_token_predicts_stays_a_target():
    model, batch = tiny("llama"), pad(samples([9, 4, 6]))
    batch["labels"][1, 4] = batch["labels"][2, 6] = PAD
    call = call_of(model)
    assert_same_step(model, call(**batch).loss, model(**batch).loss)
    assert_same_step(model, call.loss_only(**batch)["loss"], model(**batch).loss)


def test_a_batch_without_targets_has_weight_zero_and_a_zero_gradient():
    model, batch = tiny("llama"), pad(samples([5, 3]))
    output = call_of(model).loss_only(**batch | {"labels": torch.full_like(batch["labels"], -100)})
    assert (output["loss"], output["weight"]) == (0, 0) and not gradient(model, output["loss"]).any()


def test_other_forms_of_a_call():
    model, batch = tiny("bert"), pad(samples([7, 3, 12]))
    call, ids, mask = call_of(model), batch["input_ids"], batch["attention_mask"]
    emptied = mask * torch.tensor([[1], [0], [1]])
    for args, kwargs in [
        ((ids, mask, ids % 2), {}),
        ((ids,), {"attention_mask": mask.bool(), "position_ids": 2 * torch.arange(12)[None], "return_dict": False}),
        ((), {"inputs_embeds": torch.randn(3, 12, 16), "attention_mask": mask.float()}),
        ((ids,), {"attention_mask": mask * (torch.arange(12) != 1)}),
        ((ids,), {"attention_mask": emptied}),
        ((ids[2:, :1],), {"attention_mask": mask[2:, :1]}),
    ]:
        real = kwargs.get("attention_mask", mask).bool()
        found, expected = call(*args, **kwargs), model(*args, **kwargs)
        assert type(found) is type(expected)
        torch.testing.assert_close(found[0][real], expected[0][real], atol=1e-4, rtol=1e-4)


def test_a_call_that_cannot_be_packed_runs_padded_with_one_warning(caplog):
    model, batch = tiny("mistral"), pad(samples(LENGTHS))
    call, gaps = call_of(model), batch["attention_mask"] * (torch.arange(30) != 20)
    for change in [{"logits_to_keep": 1, "labels": None}, {"attention_mask": gaps}] * 2:
        assert torch.equal(call(**batch | change).logits, model(**batch | change).logits)
    call(input_ids=batch["input_ids"])
    first, second, third = warnings_in(caplog)
    assert "logits_to_keep" in first and "sliding window" in second and "no attention_mask" in third


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_activation_checkpointing_also_beside_a_padded_pass(reentrant, implementation):
    model, batch = tiny("llama", attn_implementation=implementation, use_cache=False), pad(samples(LENGTHS))
    expected = gradient(model, 2 * model(**batch).loss)
    enable_checkpointing(model, reentrant)
    assert relative_error(gradient(model, model(**batch).loss + call_of(model)(**batch).loss), expected) < 1e-4
    assert model.config._attn_implementation == implementation


def test_the_comparison_and_a_failed_backward_pass_leave_no_trace():
    def fail(_):
        raise torch.OutOfMemoryError

    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny("llama", attention_dropout=0.5, max_position_embeddings=16, rope_parameters=rope)
    model.model.norm.eval()
    batch = pad(samples(LENGTHS))
    model(**batch)  # which stretches RoPE

    def state():
        buffers = [each.tolist() for each in model.buffers()]
        modules = [(each.training, sorted(vars(each))) for each in model.modules()]
        return buffers, modules, dict(vars(model.config)), int(model.model.rotary_emb.max_seq_len_cached)

    before, call, losses = state(), call_of(model), []
    for _ in range(2):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(call.loss_only(**batch)["loss"])
        assert state() == before
    assert losses[0] == losses[1] and torch.equal(gradient(model, losses[0]), gradient(model, losses[1]))
    model.model.norm.weight.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        call.loss_only(**batch)["loss"].backward()
    assert state() == before


def with_prompt():
    import peft

    return peft.get_peft_model(tiny("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny("bloom"), "BloomForCausalLM, because its layers do not use"),
        (lambda: tiny("convolutions"), "Lfm2ForCausalLM, because its outputs"),
        (lambda: tiny("convolutions", initializer_range=0.02).bfloat16(), "depend on the other samples"),
        (lambda: tiny("classifier"), "BertForSequenceClassification, because"),
        (with_prompt, "virtual tokens"),
        (Tagger, "Tagger, because it is not a transformers model"),
    ],
)
def test_a_model_whose_packed_result_differs_is_refused_by_name(make, message):
    batch = pad(samples([4]))  # one row without padding, which could not show it
    with pytest.raises(ConfigError, match=message):
        call_of(make())(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels, position_ids=None):
        return {"loss": self.inner(input_ids, position_ids=position_ids, labels=labels).loss}


def test_a_module_of_the_users_own_that_passes_on_the_mask_and_the_positions_is_packed():
    class Weighted(Wrapper):
        def forward(self, input_ids, labels, factors, **more):
            logits = self.inner(input_ids, **more).logits * factors[..., None]
            return nn.functional.cross_entropy(logits.transpose(1, 2), labels)

    model, batch = Weighted(tiny("bert")), pad(samples(LENGTHS))
    batch["factors"] = torch.rand(batch["labels"].shape)
    assert_same_step(model, call_of(model).loss_only(**batch), model(**batch))
    with pytest.raises(ConfigError, match="cannot be used with Weighted"):
        call_of(model)(**batch | {"factors": torch.arange(1.0, 6.0)[:, None]})  # one for each row


# Rows that the user's collator has packed, with data.pack=false


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "opt", "falcon", "roberta", "modernbert", "esm", "lora"])
def test_a_collators_packed_row_gives_the_padded_batchs_result(kind, caplog):
    model = build(kind)
    call = call_of(model, pack=False)
    for rows in samples([6]), samples(LENGTHS):
        batch = pad(rows)
        assert_same_step(model, call.loss_only(**flatten(rows))["loss"], model(**batch).loss)
        logits = model(**batch).logits[batch["attention_mask"].bool()]
        torch.testing.assert_close(call(**flatten(rows)).logits[0], logits, atol=1e-4, rtol=1e-4)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("pack", [False, True])
def test_other_forms_of_packed_rows(pack):
    model, rows = tiny("llama"), samples(LENGTHS)
    call, flat = call_of(model, pack), flatten(rows)
    two = [{key: value[0] for key, value in flatten(part).items()} for part in (rows[:2], rows[2:])]
    for batch in [
        flatten(rows, return_flash_attn_kwargs=True, return_seq_idx=True),
        flatten(rows, return_flash_attn_kwargs=True, return_position_ids=False),
        flatten(rows, return_seq_idx=True, return_position_ids=False),
        flatten(rows, separator_id=7),  # a label that the sample before would predict
        flat | {"attention_mask": torch.ones_like(flat["input_ids"]), "use_cache": True},
        pad(two) | {"position_ids": nn.utils.rnn.pad_sequence([row["position_ids"] for row in two], True)},
    ]:
        assert_same_step(model, call(**batch).loss, model(**pad(rows)).loss)
        assert_same_step(model, call.loss_only(**batch)["loss"], model(**pad(rows)).loss)


def test_packed_rows_in_a_module_of_the_users_own():
    """Its only output is a loss, which for such small weights is nearly the same with a leak."""
    model, rows = Wrapper(tiny("llama", initializer_range=0.005)), samples(LENGTHS)
    assert_same_step(model, call_of(model, False)(**flatten(rows))["loss"], model.inner(**pad(rows)).loss)


def test_calls_that_were_right_keep_their_bits():
    model, rows = tiny("llama", use_cache=False), samples(LENGTHS)
    call, batch = call_of(model, pack=False), pad(rows)
    assert torch.equal(call(**flatten(rows)).logits, model(**flatten(rows)).logits)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    for positions in None, 3 * torch.arange(30)[None], torch.zeros(1, 30, dtype=torch.long):
        assert torch.equal(call(**batch, position_ids=positions).logits, model(**batch, position_ids=positions).logits)
    assert len(passes) == 6


@pytest.mark.parametrize("make", [lambda: tiny("bloom"), lambda: tiny("convolutions"), lambda: tiny("classifier")])
def test_packed_rows_are_refused_if_the_model_cannot_keep_samples_apart(make):
    model, batch = make(), flatten(samples(LENGTHS))
    del batch["labels"]
    with pytest.raises(DataError, match=f"{type(model).__name__} cannot keep them apart"):
        call_of(model, pack=False)(**batch)
