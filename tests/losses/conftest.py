"""Random inputs, and the seven terms written a second time: in float64, with complex numbers and convolutions."""

import math

import pytest
import torch
import torch.nn.functional as F


@pytest.fixture
def make_batch():
    def make(samples=2, height=9, width=12, dtype=torch.float32, seed=0):
        torch.manual_seed(seed)
        logits = (2 * torch.randn(samples, 3, height, width)).to(dtype).requires_grad_()
        field = torch.randn(samples, 4, height, width).to(dtype).requires_grad_()
        maps = (2 * torch.rand(samples, 3, height, width) - 0.7).clamp(0, 1)
        angle = math.pi * torch.rand(samples, height, width)
        valid = torch.rand(samples, height, width) < 0.8
        gt = {
            "gt_polygons_image": maps,
            "gt_field": torch.stack([angle.cos(), angle.sin()], 1) * (maps[:, 1:2] > 0),
            "distances": 30 * torch.rand(samples, 1, height, width),
            "sizes": 0.1 + 0.9 * torch.rand(samples, 1, height, width),
            "mask": (maps[:, 0] > 0.5).long().where(valid, 255),
            "valid": valid,
        }
        return {"seg_logits": logits, "seg": logits.sigmoid(), "crossfield": field}, gt

    return make


@pytest.fixture
def coefs():
    ramp = [0, 0, 0.2]
    return {
        "epoch_thresholds": [0, 5, 10],
        "seg": 10,
        "crossfield_align": 1,
        "crossfield_align90": 0.2,
        "crossfield_smooth": 0.005,
        "seg_interior_crossfield": ramp,
        "seg_edge_crossfield": ramp,
        "seg_edge_interior": ramp,
    }


@pytest.fixture
def seg_loss_params():
    return {"bce_coef": 1, "dice_coef": 0.2, "use_dist": True, "use_size": True, "w0": 50, "sigma": 10}


@pytest.fixture
def reference():
    return reference_terms


def filtered(x, kernel, mode):
    padded = F.pad(x, (1, 1, 1, 1), mode=mode)
    return F.conv2d(padded, kernel.expand(x.shape[1], 1, 3, 3), groups=x.shape[1])


def reference_terms(pred, gt):
    p, field = pred["seg_logits"].double().sigmoid(), pred["crossfield"].double()
    y, valid = gt["gt_polygons_image"].double(), gt["valid"][:, None]
    c0, c2 = torch.complex(field[:, 0], field[:, 1]), torch.complex(field[:, 2], field[:, 3])
    z = torch.complex(*gt["gt_field"].double().unbind(1))

    def energy(z):
        f = z * z * z * z + c2 * z * z + c0
        return (f * f.conj()).real

    def mean(x):
        return (x if x.ndim == 4 else x[:, None]).masked_select(valid).mean()

    scharr = torch.outer(torch.tensor([-1.0, 0, 1]), torch.tensor([47.0, 162, 47]) / 256).double()
    g = torch.complex(filtered(p, scharr, "replicate"), filtered(p, scharr.T, "replicate"))
    laplace = torch.tensor([[0.5, 1, 0.5], [1, -6, 1], [0.5, 1, 0.5]]).double() / 12

    share = (y * valid).sum((2, 3), keepdim=True) / valid.sum((2, 3), keepdim=True)
    weights = y / share.clamp_min(1e-3) + (1 - y) / (1 - share).clamp_min(1e-3)
    weights = weights + 50 * torch.exp(-(gt["distances"].double() ** 2) / 100)
    weights = weights * (1 + 1 / (math.sqrt(y[0, 0].numel()) / 2 * gt["sizes"].double()))
    dice = 1 - (2 * (p * y * valid).sum((2, 3)) + 1) / (((p + y) * valid).sum((2, 3)) + 1)
    length = g[:, 0].abs()
    where = torch.maximum((1 + torch.cos(math.pi * p[:, 0])) / 2, (1 - torch.cos(math.pi * length)) / 2)
    coupling = [mean(energy(g[:, i] / (g[:, i].abs() + 1e-6)) * g[:, i].abs().detach()) for i in (0, 1)]
    return {
        "seg": mean(weights * F.binary_cross_entropy(p, y, reduction="none")) + 0.2 * dice.mean(),
        "crossfield_align": mean(energy(z) * y[:, 1]),
        "crossfield_align90": mean(energy(1j * z) * (y[:, 1] - y[:, 2]).clamp(0, 1)),
        "crossfield_smooth": mean(filtered(field, laplace, "constant").abs() * (1 - y[:, 1:2])),
        "seg_interior_crossfield": coupling[0],
        "seg_edge_crossfield": coupling[1],
        "seg_edge_interior": mean((p[:, 1] - length).abs() * where),
    }


@pytest.fixture
def assert_matches():
    def check(terms, expected, pred, tolerance):
        """Each term's value, and its gradients by the logits and by the field."""
        leaves = pred["seg_logits"], pred["crossfield"]
        for name, value in expected.items():
            assert terms[name].item() == pytest.approx(value.item(), rel=tolerance), name
            ours, theirs = (
                torch.autograd.grad(term, leaves, retain_graph=True, materialize_grads=True)
                for term in (terms[name], value)
            )
            for a, b in zip(ours, theirs, strict=True):
                assert (a - b).abs().max() <= tolerance * b.abs().max(), name

    return check
