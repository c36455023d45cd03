"""One of the Trainer's models, and the object that stands for it as `trainer.model`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any, TypeVar

from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from torch import nn

from accel_trainer.packing import ModelCall, model_call
from accel_trainer.parallel.layout import Layout
from accel_trainer.parallel.prepare import Prepared
from accel_trainer.parallel.strategy import Strategy

T = TypeVar("T")


class Model:
    """The user's module, called with autocast, compilation, packing and gradient averaging once it is prepared."""

    def __init__(self, module: nn.Module, accelerator: Accelerator, layout: Layout) -> None:
        self.module = module
        self.strategy = Strategy(module, layout)
        self.parameters: list[nn.Parameter] = []  # known once prepared, since FSDP replaces them
        self.in_step = False  # outside a step, one process may call the model without the others
        self.was_called_in_step = False  # as `trainer.model(...)`, and not only through its parts
        self._accelerator = accelerator
        self._forward: Callable[..., Any] = module
        self._call: Any = None
        self._is_packed = False

    @property
    def forward_module(self) -> Callable[..., Any]:
        """The module, or its compiled form."""
        return self._forward

    @property
    def is_packed(self) -> bool:
        return self._is_packed

    @property
    def packed_calls(self) -> int:
        """How many calls have run without their padding."""
        return 0 if self._call is None else self._call.packed_calls

    @property
    def packing(self) -> ModelCall | None:
        """None until the model is prepared."""
        return self._call

    def use(self, prepared: Prepared) -> None:
        self.strategy, self._forward = prepared.strategy, prepared.forward
        self.parameters = list(self.module.parameters())

    def set_packing(self, pack: bool) -> None:
        if self._call is None or pack != self._is_packed:
            self._call = model_call(self.module, self._forward, pack=pack, layout=self.strategy.layout)
            self._is_packed = pack

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._invoke(self._call, args, kwargs) if self._call is not None else self._forward(*args, **kwargs)

    def loss_only(self, /, **batch: Any) -> Any:
        """A call whose caller reads only the loss, so that logits without a target need not be computed."""
        return self._invoke(self._call.loss_only, (), batch) if self._call is not None else self._forward(**batch)

    def forward(self, function: Callable[[], T], locally: bool = False) -> T:
        """Run a loss function under autocast, as a forward pass of this model."""
        run = self.strategy.forward_locally if locally else self.strategy.forward
        if not self._accelerator.native_amp:
            return run(function)
        with self._accelerator.autocast():
            return run(function)

    def as_counted(self, batch: Any) -> Any:
        """After a loss function: the batch without the labels that packing left out of the model's loss."""
        return batch if self._call is None else self._call.as_counted(batch)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _invoke(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.in_step:
            self.was_called_in_step = True
            if self.strategy.needs_forward:  # train_step calls the model outside `optimize`
                return self.forward(partial(self._invoke, call, args, kwargs))
        if not self._accelerator.native_amp:
            return call(*args, **kwargs)
        with self._accelerator.autocast():
            return convert_to_fp32(call(*args, **kwargs))


class ModelView:
    """`trainer.model`: calls go through the `Model`, and everything else reaches the user's module."""

    __slots__ = ("_accel_trainer_model",)  # a name that hides none of the module's own attributes
    _accel_trainer_model: Model

    def __init__(self, model: Model) -> None:
        object.__setattr__(self, "_accel_trainer_model", model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._accel_trainer_model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(_module(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_module(self), name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(_module(self))

    def __getitem__(self, key: Any) -> Any:
        return _module(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(_module(self))

    def __len__(self) -> int:
        return len(_module(self))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(_module(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _module(self).__reduce_ex__(protocol)


def as_own_loss(function: Callable[[Any], T], models: Iterable[Model]) -> Callable[[Any], T]:
    """A user's function of a batch, in which packed rows stay apart however it calls the models."""
    watching = [call for model in models if (call := model.packing) is not None and call.watches_own_loss]
    if not watching:
        return function

    def watched(batch: Any) -> T:
        with ExitStack() as stack:
            for call in watching:
                stack.enter_context(call.in_own_loss(batch))
            result = function(batch)
        for call in watching:
            call.watch_result(result)
        if not any(call.saw_call() for call in watching):
            watching[0].warn_of_unseen_rows(batch)
        return result

    return named_like(function, watched)


def named_like(function: Any, wrapper: Callable[[Any], T]) -> Callable[[Any], T]:
    """How a loss is weighted is remembered under its name, which a partial or a callable object does not carry."""
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    wrapper.__name__ = type(function).__name__
    return update_wrapper(wrapper, function, updated=())


def loss_only_call(model: Any) -> Any:
    """The cheapest way to call `trainer.model` for its loss. A subclass may have put any callable there."""
    return model._accel_trainer_model.loss_only if type(model) is ModelView else model


def _module(view: ModelView) -> Any:
    return view._accel_trainer_model.module
