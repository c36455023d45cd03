"""Finding a model's layers: the modules that are sharded, checkpointed or initialized one at a time."""

import inspect
from collections.abc import Collection

from torch import nn

from accel_trainer.integrations.layers import declared_layer_classes


def layers_of_classes(model: nn.Module, class_names: Collection[str]) -> list[nn.Module]:
    """The submodules that are instances of these classes, parents before their children."""
    return [
        module
        for module in model.modules()
        if module is not model and is_callable(module) and any(c.__name__ in class_names for c in type(module).__mro__)
    ]


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that the model declares, or else the blocks in its ModuleLists and Sequentials. None is nested."""
    return outermost(layers_of_classes(model, declared_layer_classes(model)) or _blocks(model))


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {part for module in modules for part in module.modules() if part is not module}
    return [module for module in dict.fromkeys(modules) if module not in inner]


def children_first(model: nn.Module) -> list[nn.Module]:
    order: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            if child not in order:
                visit(child)
        order[module] = None

    visit(model)
    return list(order)


def is_callable(module: nn.Module) -> bool:
    """False for containers such as ModuleList, whose hooks would never run."""
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward  # a scripted class raises otherwise


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Members of a container that have parameters and submodules. One that holds a stack of them is looked into."""
    blocks = []
    for child in module.children():
        inner = _blocks(child)
        is_member = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict) and is_callable(child)
        is_block = is_member and bool(child._modules) and count_parameters(child) > 0
        repeats = len({type(block) for block in inner}) < len(inner)
        holds_stack = repeats and 2 * sum(map(count_parameters, inner)) > count_parameters(child)
        blocks += [child] if is_block and not holds_stack else inner
    return blocks


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def sparse_layers(model: nn.Module) -> list[str]:
    return [
        name or type(module).__name__
        for name, module in model.named_modules()
        if getattr(module, "sparse", False) is True and any(p.requires_grad for p in module.parameters())
    ]
