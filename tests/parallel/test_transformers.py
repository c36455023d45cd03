"""Common models under FSDP2. One launch serves every test, since importing transformers is most of the time."""

import warnings

import torch

from accel_trainer import Trainer
from tests.parallel.models import NAMES, build, samples
from tests.support.fsdp import turn_on_fsdp2
from tests.support.processes import run_processes
from tests.support.toys import SGD, relative_error, settings, trained, weights


def trainer_for(name, model, **train):
    config = settings(SGD, data={"batch_size": 3, "micro_batch_size": 1}, train={"grad_clip": None, **train})
    return Trainer(model, samples(name), config=config)


def update(name, dropout=0.0, **train):
    model = build(name, dropout)
    before, trainer = weights(model), trainer_for(name, model, **train)
    return trained(trainer) - before, trainer


def sharded_updates():
    turn_on_fsdp2()
    updates = {}
    for name in NAMES:
        with warnings.catch_warnings(record=True) as caught:
            updates[name], trainer = update(name)
        assert not [warning for warning in caught if "FSDP" in str(warning.message)]
        assert "WARNING" not in (trainer.run_dir / "train.log").read_text(), name
        model = trainer.unwrapped_model
        assert all(hasattr(parameter, "to_local") for parameter in model.parameters())
        assert sum(hasattr(module, "reshard") for module in model.modules()) >= 3, name
    with_dropout = update("bert", 0.3)[0]
    turn_on_fsdp2(activation_checkpointing=True)
    assert torch.equal(update("bert", 0.3)[0], with_dropout)
    return updates


def test_common_models_shard_with_the_default_policy_and_get_the_gradient_of_one_process():
    updates = run_processes(sharded_updates, timeout=400)[0]
    for name in NAMES:
        assert relative_error(updates[name], update(name)[0]) < 1e-4, name
