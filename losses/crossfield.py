"""Terms on the frame field alone. A direction is the complex number row + i·column."""

from torch import Tensor

from .base import Loss
from .batches import Batch, planes, total, valid_mean, validity
from .stencils import laplacian


def misalignment(pred: Batch, row: Tensor, column: Tensor) -> Tensor:
    """|z⁴ + c₂z² + c₀|², which is 0 where z = row + i·column is one of the frame's directions."""
    c0_real, c0_imag, c2_real, c2_imag = planes(pred, "crossfield", 4)
    z2_real, z2_imag = row * row - column * column, 2 * row * column
    sum_real, sum_imag = z2_real + c2_real, z2_imag + c2_imag
    real = z2_real * sum_real - z2_imag * sum_imag + c0_real
    imag = z2_real * sum_imag + z2_imag * sum_real + c0_imag
    return real * real + imag * imag


class _AlignmentLoss(Loss):
    targets = frozenset({"gt_polygons_image", "gt_field"})
    fusable = True

    def __init__(self, name: str, *, over_edges: bool = False) -> None:
        """`over_edges` averages over the edge pixels, not all, so the term doesn't fade where objects are few."""
        super().__init__(name)
        self.over_edges = over_edges

    def _mean(self, errors: Tensor, edge: Tensor, gt: Batch) -> Tensor:
        if not self.over_edges:
            return valid_mean(errors * edge, gt)
        edge = edge * validity(gt, edge)
        return total(errors * edge) / total(edge).clamp_min(1)


class CrossfieldAlignLoss(_AlignmentLoss):
    """On edges, one of the frame's directions should be the true tangent."""

    def compute(self, pred_batch: Batch, gt_batch: Batch) -> Tensor:
        row, column = planes(gt_batch, "gt_field", 2)
        edge = planes(gt_batch, "gt_polygons_image", 2)[1]
        self.extra_info["gt_field"] = gt_batch["gt_field"]
        return self._mean(misalignment(pred_batch, row, column), edge, gt_batch)


class CrossfieldAlign90Loss(_AlignmentLoss):
    """On edges, away from corners, the frame's other direction should be the normal."""

    def compute(self, pred_batch: Batch, gt_batch: Batch) -> Tensor:
        row, column = planes(gt_batch, "gt_field", 2)
        edge, vertex = planes(gt_batch, "gt_polygons_image", 3)[1:3]
        return self._mean(misalignment(pred_batch, -column, row), (edge - vertex).clamp(0, 1), gt_batch)


class CrossfieldSmoothLoss(Loss):
    """Off the edges, the field should vary slowly."""

    targets = frozenset({"gt_polygons_image"})
    fusable = True

    def compute(self, pred_batch: Batch, gt_batch: Batch) -> Tensor:
        edge = planes(gt_batch, "gt_polygons_image", 2)[1]
        a, b, c, d = (laplacian(plane).abs() for plane in planes(pred_batch, "crossfield", 4))
        return valid_mean((a + b + c + d) * (1 - edge), gt_batch) / 4
