import pytest
import torch
from safetensors.torch import load_file

from accel_trainer import EMA, AccelTrainerError, Trainer, distributed
from tests.support.fsdp import turn_on_fsdp2
from tests.support.processes import run_processes
from tests.support.toys import (
    SGD,
    At,
    Regressor,
    Tagger,
    curve,
    mlp,
    pad,
    points,
    relative_error,
    settings,
    texts,
    trained,
    use_cpu_scaler,
)
from tests.trainer.test_several_models import duel

LENGTHS = [1, 30, 3, 17, 2, 20, 9, 11, 4, 8, 15]  # the last batch has fewer samples than there are processes


def tagger(folder, *stops, **data):
    sizes = {"batch_size": 5, "micro_batch_size": 2, **data}
    config = settings(dir=folder, train={"max_steps": 10}, data=sizes, optimizer={"params": {"lr": 0.01}})
    callbacks = [EMA(0.5), At(*stops)]
    return Trainer(Tagger(), texts(LENGTHS), texts(LENGTHS[:6]), config=config, collate_fn=pad, callbacks=callbacks)


def sharded_runs():
    turn_on_fsdp2()
    whole = tagger("sharded")
    result = trained(whole)
    assert whole.accelerator.is_fsdp2 and all(hasattr(p, "to_local") for p in whole.unwrapped_model.parameters())
    whole.export("sharded-export", "latest")
    tagger("broken", 4).fit()
    assert torch.equal(trained(tagger("broken")), result)
    with pytest.raises(AccelTrainerError, match="auto cannot work with FSDP2"):
        tagger("auto", micro_batch_size="auto")
    normed = Regressor(torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(1)), points(8), points(4), config=settings())
    normed.fit()
    assert len(set(distributed.gather(normed.model[1].running_mean.item()))) == 1
    return result, trained(use_cpu_scaler(tagger("scaled"))), duel("sharded-duel")[0]


def test_fsdp2_trains_evaluates_resumes_and_exports_as_one_process_does(tmp_path):
    plain = tagger("plain")
    expected = trained(plain)
    exported = load_file(plain.export("export", "latest") / "model.safetensors")
    for result, scaled, dueled in run_processes(sharded_runs):
        assert relative_error(result, expected) < 1e-5 and relative_error(scaled, expected) < 1e-5
        assert relative_error(dueled, duel("duel")[0]) < 1e-5
    assert curve(tmp_path / "sharded", split="eval") == pytest.approx(curve(plain.run_dir, split="eval"), rel=1e-5)
    torch.testing.assert_close(load_file("sharded-export/model.safetensors"), exported)
    assert len(list(tmp_path.glob("sharded/checkpoints/checkpoint-10/optimizer*.safetensors"))) == 2


def sharded_in_bf16():
    turn_on_fsdp2("bf16")
    model, seen = mlp(), set()
    trainer = Regressor(model, points(8), points(2), config=settings(SGD, precision="bf16"))
    model[0].register_forward_hook(lambda module, inputs, output: seen.add((inputs[0].dtype, output.dtype)))
    result = trained(trainer)
    tagging = Trainer(Tagger(), texts(LENGTHS), config=settings(precision="bf16"), collate_fn=pad)
    tagging.fit()
    with torch.no_grad():
        loss = tagging.model(**pad(texts(LENGTHS)))["loss"]
    assert loss != loss.bfloat16().float()  # the loss decides the best checkpoint, so it is not rounded
    return result, seen, trainer.run_dir


def test_mixed_precision_rounds_no_input_or_output_and_a_model_with_no_layers_to_shard_is_reported():
    result, seen, folder = run_processes(sharded_in_bf16)[0]
    assert relative_error(result, trained(Regressor(mlp(), points(8), config=settings(SGD)))) < 1e-2
    assert seen == {(torch.float32, torch.bfloat16)} and result.dtype == torch.float32
    assert "no layers to shard" in (folder / "train.log").read_text()


def leg(sharded, stop):
    if sharded:
        turn_on_fsdp2(activation_checkpointing=stop == 2)
    tagger("relay", stop).fit()


def test_a_checkpoint_moves_between_fsdp2_ddp_and_one_process_in_every_direction():
    legs = [(False, 1), (True, 2), (True, 3), (False, 2), (True, 2), (False, 1), (False, 2)]
    for stop, (sharded, count) in enumerate(legs, start=1):
        run_processes(leg, sharded, stop, count=count)
    relay, plain = tagger("relay"), tagger("plain")
    assert relative_error(trained(relay), trained(plain)) < 1e-5
    assert relay.evaluate() == pytest.approx(plain.evaluate(), rel=1e-5)
