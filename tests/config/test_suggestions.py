"""An unknown key's error names a setting that exists."""

import pytest

from accel_trainer import TrainerConfig, load_config
from accel_trainer.config.suggestions import SETTING_FOR_FLAG
from accel_trainer.config.usage import describe_settings
from accel_trainer.errors import ConfigError


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--learning_rate 0.1", r"key=value.*did you mean optimizer\.params\.lr\?"),
        ("--learning-rate=0.1", r"optimizer\.params\.lr\?"),
        ("--lr 0.1", r"optimizer\.params\.lr\?"),
        ("--optimizer.lr 0.1", r"optimizer\.params\.lr\?"),
        ("--per_device_train_batch_size 8", r"data\.batch_size\?.*over all processes"),
        ("--trainer.accumulate_grad_batches 4", r"data\.micro_batch_size\?"),
        ("--trainer.max_epochs=4", r"train\.max_epochs\?"),
        ("--trainer.devices 2", "accelerate launch"),
        ("--bf16", "precision=bf16"),
        ("--train.max_steps 5", r"write train\.max_steps=5,"),
        ("--optimizer.params.eps 1e-6", r"write optimizer\.params\.eps=1e-6,"),
        ("--optimizer.params.password 1234", r"password=VALUE"),
        ("--optimizer sgd", "is a section.*target"),
        ("--config c.yaml", r"write config=FILE\.yaml"),
    ],
)
def test_flags_of_other_trainers_and_values_after_a_space(arguments, advice):
    with pytest.raises(ConfigError, match=advice):
        load_config(argv=arguments.split())


def test_each_translated_flag_leads_to_a_real_setting():
    keys = {key for key, _, _ in describe_settings(TrainerConfig)}
    for flag, setting in SETTING_FOR_FLAG.items():
        assert setting.partition("=")[0] in keys or setting.startswith("optimizer.params.")
        with pytest.raises(ConfigError) as error:
            load_config(argv=[f"--{flag}", "1"])
        assert f"did you mean {setting}?" in str(error.value)
