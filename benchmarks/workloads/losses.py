"""The frame-field loss's work, forward and backward."""

from collections.abc import Callable

import torch
from torch import Tensor

import losses

RAMP = [0, 0, 0.2]
COEFS = {
    "seg": 10,
    "crossfield_align": 1.0,
    "crossfield_align90": 0.2,
    "crossfield_smooth": 0.005,
    "seg_interior_crossfield": RAMP,
    "seg_edge_crossfield": RAMP,
    "seg_edge_interior": RAMP,
}


def targets(samples: int, side: int, device: str = "cpu") -> dict[str, Tensor]:
    """Random targets, as sparse as a town's. No branch of the loss depends on their values."""
    shares = torch.tensor([0.4, 0.1, 0.01]).view(3, 1, 1)
    maps = (torch.rand(samples, 3, side, side) < shares).float()
    tangents = torch.nn.functional.normalize(torch.randn(samples, 2, side, side)) * maps[:, 1:2]
    batch = {"gt_polygons_image": maps, "gt_field": tangents, "valid": torch.rand(samples, side, side) < 0.95}
    return {key: value.to(device) for key, value in batch.items()}


def frame_field_loss(
    terms: tuple[str, ...] = tuple(COEFS),
    samples: int = 8,
    side: int = 256,
    compiled: bool = True,
    channels_last: bool = False,
    device: str = "cpu",
) -> Callable[[], None]:
    """The `multiloss` form with its pixel weights, from logits to their gradients."""
    torch.manual_seed(0)
    coefs = {"epoch_thresholds": [0, 5, 10], **{name: COEFS[name] for name in terms}}
    loss = losses.weighted_frame_field_loss(coefs, {"bce_coef": 1.0, "dice_coef": 0.2}).to(device)
    if compiled:
        loss.compile()
    batch = targets(samples, side, device)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    logits, field = (
        torch.randn(samples, channels, side, side).to(device, memory_format=layout).requires_grad_()
        for channels in (3, 4)
    )

    def work() -> None:
        logits.grad = field.grad = None
        loss({"seg": logits.sigmoid(), "seg_logits": logits, "crossfield": field}, batch, epoch=10)[0].backward()
        if device == "cuda":
            torch.cuda.synchronize()

    work()
    return work
