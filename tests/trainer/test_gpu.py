import pytest
import torch

from accel_trainer import EMA, Trainer, set_seed
from accel_trainer.protein import E1Collator, E1Config, E1ForMaskedLM, E1Trainer
from tests.support.toys import SGD, At, Regressor, Tagger, curve, mlp, pad, points, settings, texts, trained

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_is_real_and_learns(precision, dtype):
    model, seen = mlp(), set()
    model[0].register_forward_hook(lambda module, inputs, output: seen.add((output.dtype, output.device.type)))
    config = settings(precision=precision, train={"max_steps": 200}, optimizer={"params": {"lr": 0.03}})
    trainer = Regressor(model, points(64), config=config)
    assert trained(trainer).dtype == torch.float32 and seen == {(dtype, "cuda")}
    assert (trainer.accelerator.scaler is not None) == (precision == "fp16")
    assert curve(trainer.run_dir)[200] < curve(trainer.run_dir)[10] / 5


@pytest.mark.parametrize("optimizer", [{}, SGD])
def test_the_fp16_scaler_skips_overflows_and_resumes_exactly(optimizer):
    def trainer(folder, *stops):
        far = [{**point, "y": point["y"] + 100} for point in points(32)]
        config = settings(
            optimizer, dir=folder, precision="fp16", train={"max_steps": 20}, data={"micro_batch_size": 8}
        )
        return Regressor(mlp(0.2), far, config=config, callbacks=[At(*stops)])

    whole = trainer("whole")
    expected = trained(whole)
    assert expected.isfinite().all() and 0 < whole.state.skipped_steps < 20
    trainer("broken", 12).fit()
    resumed = trainer("broken")
    assert torch.equal(trained(resumed), expected) and resumed.state == whole.state


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
@pytest.mark.parametrize("data", [{}, {"micro_batch_size": 2, "num_workers": 1}])
@pytest.mark.parametrize("task", ["tagger", "e1"])
def test_an_ordinary_step_never_waits_for_the_device(precision, data, task):
    def guard(trainer):
        torch.cuda.set_sync_debug_mode("error" if trainer.state.step == 2 else "default")

    set_seed(0)
    config = settings(precision=precision, train={"max_steps": 9}, data={"batch_size": 4, **data})
    options = {"config": config, "callbacks": [EMA(), At(2, 8, action=guard)]}
    if task == "tagger":
        trainer = Trainer(Tagger(), texts(range(2, 50)), collate_fn=pad, **options)
    else:
        model = E1ForMaskedLM(
            E1Config(hidden_size=64, intermediate_size=64, num_hidden_layers=3, num_attention_heads=2)
        )
        rows = ["MKV" * (1 + i % 5) + ",ACDE" * (i % 3) for i in range(48)]
        trainer = E1Trainer(model, rows, collate_fn=E1Collator(), **options)
    try:
        assert trainer.fit().step == 9
    finally:
        torch.cuda.set_sync_debug_mode("default")
