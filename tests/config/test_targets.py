import pytest
from omegaconf import OmegaConf

from accel_trainer import instantiate
from accel_trainer.config.schema import OptimizerConfig
from accel_trainer.errors import ConfigError

LINEAR = {"target": "torch.nn.Linear", "params": {"in_features": 2, "out_features": 3}}


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
def test_nested_targets_are_built(wrap):
    model = instantiate(wrap({"target": "torch.nn.ModuleList", "params": {"modules": [LINEAR, LINEAR]}}))
    assert [layer.weight.shape for layer in model] == [(3, 2), (3, 2)]
    assert model[0] is not model[1]


def test_a_dataclass_with_arguments_and_overrides():
    spec = OptimizerConfig("torch.optim.SGD", {"lr": {"target": "never.imported"}, "momentum": 0.9})
    optimizer = instantiate(spec, instantiate(LINEAR).parameters(), lr=0.5)
    assert (optimizer.defaults["lr"], optimizer.defaults["momentum"]) == (0.5, 0.9)


def test_a_mapping_that_only_mentions_a_target_stays_data():
    columns = {"target": "price", "input": "size"}
    assert instantiate({"target": "builtins.dict", "params": {"columns": columns}}) == {"columns": columns}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"params": {}}, "needs a target"),
        ({"target": "torch.nn.Linaer"}, "Linaer"),
        ({"target": "math.pi"}, "not a class"),
        ({"target": "torch.nn.ReLU", "inplace": True}, "under params"),
        ({"target": "torch.nn.ReLU", "params": {"in_place": True}}, "in_place.*takes inplace"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(ConfigError, match=message):
        instantiate(spec)
