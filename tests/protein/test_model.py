import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.nn.functional import scaled_dot_product_attention

from accel_trainer import AccelTrainerError
from accel_trainer.packing import model_call
from accel_trainer.parallel.layout import Layout
from accel_trainer.protein import E1BatchPreparer, E1Collator, E1Config, E1ForMaskedLM, ModelConfig
from accel_trainer.protein.attention import plan_attention
from tests.protein.samples import TINY, proteins

SINGLES, FAMILIES = ["MKVLAAGICLLSTQ", "ACD"], ["ACDEFG,HIKMNPQRS,TVWY", "GG,BXZUO", "MKV"]


@pytest.fixture
def model():
    return E1ForMaskedLM.from_pretrained(TINY)


def masked(rows, device="cpu"):
    collator = E1Collator(0.5)
    collator.set_epoch(0)
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in collator(rows).items()}


def gradients(model, batch):
    return torch.autograd.grad(model(**batch).loss, list(model.parameters()))


@pytest.mark.parametrize("lengths", [None, [[19], [10, 14, 9], [6, 9]]])
def test_outputs_equal_the_originals(model, lengths):
    expected = load_file(TINY / "expected.safetensors")
    inputs = {key: value for key, value in expected.items() if not value.is_floating_point()}
    output, real = model(**inputs, sequence_lengths=lengths), inputs["sequence_ids"] >= 0
    torch.testing.assert_close(output.logits[real], expected["logits"][real], atol=1e-4, rtol=0)
    torch.testing.assert_close(output.embeddings[real], expected["embeddings"][real], atol=1e-4, rtol=0)
    assert output.loss.item() == pytest.approx(expected["loss"].item(), abs=1e-4)
    assert output.weight == inputs["labels"].count_nonzero()


@pytest.mark.parametrize("row", ["MKVLAAGIC", "ACDEF,MKVLA"])
def test_logits_are_the_same_alone_padded_and_beside_others(model, row):
    prepare = E1BatchPreparer().get_batch_kwargs
    alone = model(**prepare([row])).logits[0]
    for mates in ["W" * 50], FAMILIES:
        torch.testing.assert_close(model(**prepare([*mates, row])).logits[-1, : len(alone)], alone, atol=1e-4, rtol=0)


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=4), min_size=1, max_size=3), st.integers(0, 2))
def test_attention_equals_dense_masks_forward_and_backward(lengths, extra):
    width = max(map(sum, lengths)) + extra
    ids = [[number for number, length in enumerate(row) for _ in range(length)] for row in lengths]
    ids = torch.tensor([row + [-1] * (width - len(row)) for row in ids])
    torch.manual_seed(0)
    qkv = [torch.randn(ids.numel(), 2, 4, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    queries, keys, real = ids[:, None, :, None], ids[:, None, None, :], ids.flatten() >= 0
    masks = queries == keys, (queries >= keys) & (keys >= 0)
    for pattern, mask in zip(plan_attention(ids, lengths), masks, strict=True):
        dense = scaled_dot_product_attention(*(each.unflatten(0, ids.shape).transpose(1, 2) for each in qkv), mask)
        outputs = pattern(*qkv)[real], dense.transpose(1, 2).flatten(0, 1)[real]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), qkv) for output in outputs))


def bytes_kept_for_backward(model, rows):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**masked(rows))
    return sum(storage.nbytes() for storage in kept.values())


def test_memory_is_linear_in_the_row_also_with_uneven_homologs(model):
    short, long = (bytes_kept_for_backward(model, [",".join(proteins(count, 124, 124))]) for count in (4, 16))
    uneven = bytes_kept_for_backward(model, [",".join([*proteins(15, 4, 4), "A" * 1924])])
    assert long < 4 * short and uneven < 1.1 * long


def test_gradient_checkpointing_keeps_less_and_gives_the_same_gradients(model):
    rows = [",".join(proteins(4, 60, 100))]
    expected, kept = gradients(model, masked(rows)), bytes_kept_for_backward(model, rows)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model, masked(rows)), expected, atol=0, rtol=0)
    assert bytes_kept_for_backward(model, rows) < kept / 2


@pytest.mark.parametrize("rows", [SINGLES, FAMILIES])
def test_autocast_and_a_bf16_model_give_fp32_logits(model, rows):
    exact = model(**masked(rows)).loss.item()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(**masked(rows))
    mixed.loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    for output in mixed, model.bfloat16()(**masked(rows)):
        assert output.logits.dtype == torch.float32 and output.loss.item() == pytest.approx(exact, rel=0.05)


def test_no_targets_give_zero_loss_and_weight(model):
    output = model(**masked(["??"]))
    assert (output.loss.item(), output.weight.item()) == (0, 0)


@pytest.mark.parametrize("rows", [SINGLES, FAMILIES])
def test_with_lengths_no_value_is_read_back(model, rows):
    """A meta tensor has no values, so reading one raises."""
    output = model.to("meta")(**masked(rows, "meta"))
    output.loss.backward()
    assert output.logits.is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [SINGLES, FAMILIES])
def test_cuda_matches_the_cpu_and_never_syncs(model, rows):
    expected, batch = gradients(model, masked(rows)), masked(rows, "cuda")
    torch.testing.assert_close(gradients(model.cuda(), batch), expected, atol=1e-3, rtol=1e-3, check_device=False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(**batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("pack", [False, True])
def test_compilations_are_bounded_as_shapes_and_lengths_vary(model, pack):
    graphs, draw = [], random.Random(0)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    compiled = packed_call(model, compiled).loss_only if pack else compiled
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for step in range(30):
            most = draw.choice([1, 5])
            rows = [",".join(proteins(draw.randint(1, most), seed=draw.random())) for _ in range(draw.randint(1, 4))]
            torch.testing.assert_close(compiled(**masked(rows)).loss, model(**masked(rows)).loss)
            if step == 14:
                settled = len(graphs)
    torch.compiler.reset()
    assert 3 <= len(graphs) == settled <= 8


def test_passing_a_position_limit_warns_once(model, caplog):
    model.config.max_num_positions_within_seq, model.config.max_num_positions_global = 7, 14
    model(**masked(["MKV,MKV"]))
    assert not caplog.records
    for _ in range(2):
        model(**masked(["MKV,MKVL"]))
    sequence, row = caplog.messages
    assert "8 tokens" in sequence and "within_seq=7" in sequence and "15 tokens" in row and "global=14" in row


def test_saving_gives_back_the_same_files(model):
    model.save_pretrained("saved")
    assert json.loads(Path("saved/config.json").read_text()) == json.loads((TINY / "config.json").read_text())
    torch.testing.assert_close(load_file("saved/model.safetensors"), load_file(TINY / "model.safetensors"))
    assert Path("saved/model.safetensors").stat().st_mode == Path("saved/config.json").stat().st_mode


def test_sharded_bf16_weights_load_as_fp32(model):
    halved = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    model.save_pretrained("saved", state_dict=halved)
    assert E1Config.from_pretrained("saved").dtype == "bfloat16"
    Path("saved/model.safetensors").unlink()
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(halved)}
    for file in set(places.values()):
        save_file({name: halved[name] for name in halved if places[name] == file}, f"saved/{file}")
    Path("saved/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    loaded = E1ForMaskedLM.from_pretrained("saved").state_dict()
    torch.testing.assert_close(dict(loaded), {name: tensor.float() for name, tensor in halved.items()}, atol=0, rtol=0)


def test_tied_and_ungated_model_survives_saving():
    model = E1ForMaskedLM(E1Config(tie_word_embeddings=True, gated_mlp=False, hidden_act="gelu"))
    model.save_pretrained("saved")
    loaded = E1ForMaskedLM.from_pretrained("saved")
    assert loaded.mlm_head[3].weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded(**masked(SINGLES)).logits, model(**masked(SINGLES)).logits)


def test_a_repo_is_downloaded_and_its_licence_named(monkeypatch, caplog):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, **more: asked.append((repo, more)) or TINY)
    assert E1ForMaskedLM.from_pretrained("hf://Profluent-Bio/E1-150m@v1").config.hidden_size == 32
    assert [(repo, more["revision"]) for repo, more in asked] == [("Profluent-Bio/E1-150m", "v1")]
    assert "licence" in caplog.text


def test_mistakes_name_their_cause(model):
    shutil.copytree(TINY, "other")
    replace(model.config, num_hidden_layers=4).save_pretrained("other")
    mistakes = {
        "do not fit its config.json.*layers.3": lambda: E1ForMaskedLM.from_pretrained("other"),
        "not a folder": lambda: E1ForMaskedLM.from_pretrained("other/nowhere"),
        "config.json does not exist": lambda: E1ForMaskedLM.from_pretrained("."),
        "type 'esm'": lambda: E1Config.from_dict({"model_type": "esm"}),
        "multiple of twice": lambda: E1Config(hidden_size=30, num_attention_heads=2),
        "model.hidden_size=128": ModelConfig(pretrained=str(TINY), hidden_size=128).build,
        "max_num_sequences=16": lambda: model(**masked([",".join("A" * 17)])),
        "sequence_lengths": lambda: model(**masked(SINGLES) | {"sequence_lengths": [[18]]}),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(AccelTrainerError, match=message):
            mistake()


def test_labels_of_minus_100_are_not_targets_and_other_wrong_labels_are_named(model):
    batch = masked(FAMILIES)
    ignored = batch | {"labels": batch["labels"].masked_fill(batch["labels"] == 0, -100)}
    for output in model(**ignored), packed_call(model)(**ignored), packed_call(model).loss_only(**ignored):
        assert output.loss.item() == pytest.approx(model(**batch).loss.item(), rel=1e-5)
        assert output.weight == batch["labels"].count_nonzero()
    for label in -1, 34:
        with pytest.raises(AccelTrainerError, match=f"labels hold {label}"):
            model(**batch | {"labels": torch.full_like(batch["labels"], label)})


def packed_call(model, forward=None):
    return model_call(model, model if forward is None else forward, pack=True, layout=Layout())


@pytest.mark.parametrize("rows", [SINGLES, FAMILIES, ["MKV"]])
def test_packed_rows_give_the_padded_result_from_the_real_tokens_alone(model, rows):
    batch, call, parameters = masked(rows), packed_call(model), list(model.parameters())
    real, padded, expected = batch["sequence_ids"] >= 0, model(**batch), gradients(model, batch)
    model.gradient_checkpointing_enable()
    packed = call(**{key: value for key, value in batch.items() if key != "sequence_lengths"})
    for name in "logits", "embeddings":
        torch.testing.assert_close(getattr(packed, name)[real], getattr(padded, name)[real], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(torch.autograd.grad(packed.loss, parameters), expected, atol=1e-4, rtol=1e-4)
    sizes = {}
    for name, part in ("layer", model.model.layers[0]), ("head", model.mlm_head):
        part.register_forward_hook(lambda _, inputs, output, name=name: sizes.update({name: len(output)}))
    loss = call.loss_only(**batch).loss
    assert sizes == {"layer": real.sum(), "head": padded.weight}
    torch.testing.assert_close(torch.autograd.grad(loss, parameters), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(model(**batch).logits, padded.logits)


def test_a_module_around_e1_is_packed_unless_it_reads_the_padding(model):
    class Pooled(torch.nn.Module):
        def __init__(self, masks):
            super().__init__()
            self.e1, self.masks = model, masks

        def forward(self, inputs):
            return (self.e1(**inputs).logits * ((inputs["sequence_ids"] >= 0) | (not self.masks))[..., None]).sum(1)

    batch = masked(FAMILIES)
    torch.testing.assert_close(
        packed_call(Pooled(True)).loss_only(inputs=batch), Pooled(True)(batch), atol=1e-3, rtol=0
    )
    call = packed_call(Pooled(False))
    call(masked(["MKV"]))  # no padding yet
    with pytest.raises(AccelTrainerError, match="cannot be used with Pooled"):
        call(batch)
