"""Finding a network's encoder, and freezing it."""

from torch import nn

from .classifier import find_head, is_library_classifier

_ENCODER_NAMES = ("encoder", "backbone", "segformer")


def find_encoder(model: nn.Module) -> nn.Module | None:
    """The module that holds the whole encoder. A classifier has none: its encoder is all but its head."""
    modules = [model]
    for module in modules:  # Breadth first: the list grows as it is read.
        children = dict(module.named_children())
        if is_library_classifier(module):
            continue
        for name in _ENCODER_NAMES:
            if name in children:
                return children[name]
        modules += children.values()
    return None


def _encoder_modules(model: nn.Module) -> list[nn.Module]:
    """Each of the encoder's modules, nested ones too."""
    if (encoder := find_encoder(model)) is not None:
        return list(encoder.modules())
    if not (head := find_head(model)):
        raise ValueError(f"Found no encoder in {type(model).__name__}: name that part `encoder` or `backbone`")
    in_head = {module for layer in head for module in layer.modules()}
    return [module for module in model.modules() if module not in in_head]


def encoder_parameters(model: nn.Module) -> list[nn.Parameter]:
    own = (parameter for module in _encoder_modules(model) for parameter in module.parameters(recurse=False))
    return list(dict.fromkeys(own))


def set_trainable(part: nn.Module, trainable: bool, training: bool) -> None:
    part.requires_grad_(trainable).train(trainable and training)


def set_encoder_trainable(model: nn.Module, trainable: bool = True) -> None:
    """A frozen encoder gets no gradients and is in eval mode, so neither its weights nor its statistics change."""
    modules = _encoder_modules(model)
    inside = set(modules)
    for module in modules:
        if inside.issuperset(module.modules()):
            set_trainable(module, trainable, model.training)
        else:  # It holds the head too, and keeps its mode; but a class token or the like is the encoder's.
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(trainable)
