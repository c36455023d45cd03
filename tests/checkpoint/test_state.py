import copy
import json
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler as lr

from accel_trainer import Checkpoints
from accel_trainer.checkpoint.codec import Encoder, decode
from accel_trainer.checkpoint.tensor_files import DTYPE_CODES
from accel_trainer.errors import CheckpointError
from tests.checkpoint.parts import Holder, assert_same, network, rewrite, save_one, stamped, train

KEYS = st.none() | st.integers() | st.sampled_from(["", "a", "a.0", "0", "$tensor", "__metadata__"]) | st.binary()
VALUES = st.recursive(
    KEYS | st.floats() | st.text() | st.booleans() | st.frozensets(KEYS) | st.integers(0, 99).map(torch.tensor),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS | st.tuples(KEYS), inner),
    max_leaves=12,
)


@given(VALUES)
def test_any_nesting_survives_strict_json(value):
    encoder = Encoder("x")
    text = json.dumps(encoder.encode(value), allow_nan=False)
    assert_same(decode(json.loads(text), lambda key, *_: encoder.tensors[key]), value)


@pytest.mark.parametrize("background", [True, False])
def test_every_kind_of_value_comes_back_exactly(background):
    grid = torch.arange(6.0).reshape(2, 3)
    state = {
        "floats": [math.nan, math.inf, -math.inf, -0.0, 0.1, 2**80, 1 + 2j],
        "keys": {1: "int", "1": "text", (1, 2): "tuple", "$float": "not a tag", "\udcff": b"", "é": b"\x00\xff"},
        "containers": [Counter(a=2), OrderedDict(b=1, a=2), {1, "a"}, deque([1], 3), defaultdict(list, a=[1])],
        "numpy": [np.float32(0.1), np.float64("nan"), np.bool_(True), np.str_(""), np.array(3), np.zeros((0, 2))],
        "arrays": [np.eye(2, 3, dtype=">f4").T, np.array(["a", "bc"]), np.array(["2020-01-01"], "datetime64[D]")],
        "generators": [random.Random(1).getstate(), np.random.default_rng(1).bit_generator.state],
        "views": [grid, grid, grid.T, grid[1], grid[:1, 2], grid[0, 0], grid[:0], torch.ones(1).expand(3)],
        "odd": [grid.to_sparse(), (grid * 1j).to(torch.complex128), (grid * 1j).conj()],
        "dtypes": [grid.to(dtype) for dtype in DTYPE_CODES],
        "others": [torch.bfloat16, torch.device("cpu"), torch.Size([2]), Path("a/b"), bytearray(b"a")],
    }
    path, loaded = save_one({"../odd name": Holder(state)}, background=background), Holder()
    Checkpoints(path.parent).load({"../odd name": loaded})
    assert_same(loaded.state, state)
    assert loaded.state["containers"][3].maxlen == 3 and loaded.state["containers"][4]["new"] == []
    assert loaded.state["arrays"][0].flags.writeable
    assert {file.suffix for file in path.iterdir()} == {".json", ".safetensors"}
    json.loads((path / "state.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    "value", [object(), print, np.array([None]), namedtuple("Pair", "a")(1), torch.ones(1, device="meta")]
)
def test_state_that_cannot_be_stored_is_named_at_start_up(value):
    with pytest.raises(CheckpointError, match=r"callback\.history\.0 is "):
        Checkpoints("c").check({"callback": Holder({"history": [value]})})
    assert not Path("c").exists()


@pytest.mark.parametrize(("objects", "message"), [(nn.Tanh(), "must be a dict"), ({"epoch": 3}, "needs state_dict")])
def test_wrong_objects_are_explained(objects, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoints("c").save(1, objects)


def assert_resumes_exactly(build, advance, before=3):
    first, second = build(), build()
    for _ in range(before):
        advance(first)
    Checkpoints(save_one(first).parent).load(second)
    for _ in range(4):
        advance(first)
        advance(second)
    assert_same(second["model"].state_dict(), first["model"].state_dict())
    assert_same(second["optimizer"].state_dict(), first["optimizer"].state_dict())


OPTIMIZERS = [
    kind for kind in vars(torch.optim).values() if isinstance(kind, type) and kind is not torch.optim.Optimizer
]


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_torch_optimizer_resumes_exactly(kind, before):
    sparse = kind in (torch.optim.SparseAdam, torch.optim.SGD)

    def build():
        torch.manual_seed(0)
        model = nn.Embedding(5, 3, sparse=sparse)
        settings = {torch.optim.SGD: {"momentum": 0.9}, torch.optim.LBFGS: {"max_iter": 2}}.get(kind, {})
        return {"model": model, "optimizer": kind(model.parameters(), lr=0.1, **settings)}

    def advance(objects):
        def closure():
            objects["optimizer"].zero_grad()
            loss = objects["model"](torch.tensor([1, 3, 1])).pow(4).sum()
            loss.backward()
            return loss

        objects["optimizer"].step(closure)

    assert_resumes_exactly(build, advance, before)


SCHEDULERS = {
    "Lambda": lambda o: lr.LambdaLR(o, lambda step: 0.9**step),
    "Multiplicative": lambda o: lr.MultiplicativeLR(o, lambda step: 0.9),
    "Step": lambda o: lr.StepLR(o, 2),
    "MultiStep": lambda o: lr.MultiStepLR(o, [2, 5, 5]),
    "Polynomial": lambda o: lr.PolynomialLR(o, 9),
    "Cosine": lambda o: lr.CosineAnnealingLR(o, 9),
    "Restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "Cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2),
    "OneCycle": lambda o: lr.OneCycleLR(o, 0.1, 20),
    "Plateau": lambda o: lr.ReduceLROnPlateau(o, patience=1),
    "Sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ExponentialLR(o, 0.9)], [4]),
    "Chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "SWA": lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_torch_scheduler_resumes_exactly(name):
    def build():
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        return {"model": model, "optimizer": optimizer, "schedule": SCHEDULERS[name](optimizer)}

    def advance(objects):
        train(objects["model"], objects["optimizer"])
        objects["schedule"].step(*([1.0] if name == "Plateau" else []))

    assert_resumes_exactly(build, advance)


def test_fp32_optimizer_state_of_bf16_weights_is_not_rounded():
    def build():
        model = network().bfloat16()
        return {"model": model, "optimizer": torch.optim.NAdam(model.parameters(), lr=torch.tensor(0.01))}

    assert_resumes_exactly(build, lambda objects: train(**objects))


def test_optimizer_state_follows_names_and_covers_loose_parameters():
    def build(order):
        model, loose = network(), nn.Parameter(torch.ones(2))
        loose.grad = torch.ones(2)
        groups = [{"params": list(model.parameters())[::order]}, {"params": [loose], "lr": 0.5}]
        return {"model": model, "optimizer": torch.optim.Adam(groups)}, [*model.parameters(), loose]

    (first, parameters), (second, counterparts) = build(1), build(-1)
    first["optimizer"].step()
    train(**first)
    path = save_one(first)
    Checkpoints(path.parent).load(second)
    for parameter, counterpart in zip(parameters, counterparts, strict=True):
        assert_same(second["optimizer"].state[counterpart], first["optimizer"].state[parameter])
    assert {"0.weight.exp_avg", "#4.exp_avg"} <= load_file(path / "optimizer.safetensors").keys()


def test_the_scaler_and_the_generators_are_restored():
    def draw():
        return random.gauss(), np.random.randn(), torch.randn(1).item()

    draw()  # leaves the second of each pair of normal values cached
    path = save_one({"scaler": torch.amp.GradScaler("cpu", init_scale=8.0)})
    expected, scaler = draw(), torch.amp.GradScaler("cpu")
    Checkpoints(path.parent).load({"scaler": scaler})
    assert draw() == expected and scaler.get_scale() == 8.0


class Awkward(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(4, 3), nn.Linear(3, 4)
        self.head.weight = self.embedding.weight
        self.module = nn.Linear(3, 3, dtype=torch.bfloat16)
        self.child = nn.BatchNorm1d(3)
        self.transposed = nn.Parameter(torch.randn(2, 3).T)
        self.register_buffer("mask", torch.full((2, 2), -math.inf).triu(seed))


def compiled_child(model):
    model.child = torch.compile(model.child, backend="eager")
    return model


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: torch.compile(m, backend="eager"), compiled_child, nn.DataParallel]
)
def test_weights_load_strictly_into_the_bare_model_and_back(wrap, background):
    model, bare = Awkward(0), Awkward(1)
    expected = copy.deepcopy(model.state_dict())
    path = save_one({"model": wrap(model)}, background=background)
    bare.load_state_dict(load_file(path / "model.safetensors"), strict=True)
    assert_same(bare.state_dict(), expected)
    other = Awkward(2)
    Checkpoints(path.parent).load({"model": wrap(other)})
    assert_same(list(other.state_dict().values()), list(expected.values()))
    assert other.head.weight is other.embedding.weight


class Counting(nn.Linear):
    seen = None

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_a_module_keeps_its_extra_state():
    first, second = Counting(1, 1), Counting(1, 1)
    first.seen = {"calls": (1, torch.ones(2))}
    Checkpoints(save_one({"model": first}).parent).load({"model": second})
    assert_same(second.seen, first.seen)


def test_objects_that_do_not_fit_are_refused_by_name(caplog):
    checkpoints, model = Checkpoints(save_one(stamped(1)).parent), network()
    for objects, message in [
        ({"critic": model}, 'no module named "critic"'),
        ({"model": network(outputs=7)}, r"another shape: 2\.bias"),
        ({"model": model[:1]}, r"only in the checkpoint: 2\.bias"),
        ({"model": model, "optimizer": torch.optim.SGD(model.parameters())}, "AdamW, which SGD cannot"),
        ({"model": model, "optimizer": torch.optim.AdamW(model[0].parameters())}, r"differing in 2\.bias"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            checkpoints.load(objects)
    newcomer = Holder("untouched")
    checkpoints.load({"newcomer": newcomer})
    assert newcomer.state == "untouched" and 'no state for "newcomer"' in caplog.text


def test_state_that_a_resumed_loop_drops_is_named(caplog):
    model = network()
    objects = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    save_one(objects | {"ema": Holder(1)})
    Checkpoints("run/checkpoints").load({"model": model})
    assert not caplog.text
    Checkpoints("run/checkpoints").load(objects)
    assert "also holds ema," in caplog.text


@pytest.mark.gpu
def test_the_generator_of_every_gpu_is_restored():
    def draw():
        return [torch.rand(1, device=f"cuda:{index}").item() for index in range(torch.cuda.device_count())]

    save_one({"x": Holder(1)})
    expected = draw()
    Checkpoints("run/checkpoints").load({"x": Holder()})
    assert draw() == expected


@pytest.mark.parametrize("saved", ["channels_last", "contiguous_format", "without strides"])
def test_optimizer_state_comes_back_in_its_parameters_memory_layout(saved):
    def make(layout):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 1)).to(memory_format=layout)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)}

    def step(objects):
        objects["optimizer"].zero_grad()
        objects["model"](torch.linspace(-1, 1, 27).reshape(1, 3, 3, 3)).square().mean().backward()
        objects["optimizer"].step()
        return objects["model"].state_dict()

    first, resumed = make(getattr(torch, saved, torch.channels_last)), make(torch.channels_last)
    step(first)
    other = Holder(torch.rand(2, 3).t())
    path = save_one(first | {"other": other})
    if saved == "without strides":  # as release 0.1.0 wrote it
        state = json.loads((path / "state.json").read_text())
        del state["objects"]["optimizer"]["strides"], state["objects"]["optimizer"]["parameter_strides"]
        rewrite(path, "state.json", json.dumps(state).encode())
    Checkpoints(path.parent).load(resumed | {"other": other})
    assert other.state.stride() == (1, 3)
    for parameter, state in resumed["optimizer"].state.items():
        assert state["exp_avg"].stride() == state["exp_avg_sq"].stride() == parameter.stride()
    exact = {} if saved == "contiguous_format" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(step(resumed), step(first), **exact)
