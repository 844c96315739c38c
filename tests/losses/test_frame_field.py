import cmath

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import losses
from losses.stencils import laplacian, scharr


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
@pytest.mark.parametrize("given_keys", [("seg", "seg_logits"), ("seg",)])
def test_terms_match_complex_float64(
    make_batch, coefs, seg_loss_params, reference, assert_matches, dtype, tolerance, given_keys
):
    pred, gt = make_batch(dtype=dtype)
    loss = losses.weighted_frame_field_loss(coefs, seg_loss_params)
    total, terms, extra = loss({key: pred[key] for key in (*given_keys, "crossfield")}, gt, epoch=7.5)
    expected = reference(pred, gt)
    assert list(terms) == list(expected)
    assert_matches(terms, expected, pred, tolerance)
    weights = [10, 1, 0.2, 0.005, 0.1, 0.1, 0.1]
    assert total.item() == pytest.approx(sum(w * t.item() for w, t in zip(weights, terms.values(), strict=True)))
    assert extra["crossfield_align"]["gt_field"] is gt["gt_field"]


@given(height=st.integers(1, 4), width=st.integers(1, 4))
def test_stencil_adjoints_hold_at_every_border(height, width):
    x = torch.randn(1, height, width, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: (*scharr(x), laplacian(x)), x, fast_mode=True)


@given(angle=st.floats(0, 3.14))
def test_a_square_frame_along_the_wall_costs_nothing(angle):
    def alignment(field_angle):
        c0, z = -cmath.exp(4j * field_angle), cmath.exp(1j * angle)
        pred = {"crossfield": torch.tensor([c0.real, c0.imag, 0, 0]).view(1, 4, 1, 1)}
        gt = {
            "gt_field": torch.tensor([z.real, z.imag]).view(1, 2, 1, 1),
            "gt_polygons_image": torch.tensor([0.0, 1, 0]).view(1, 3, 1, 1),
        }
        return [term("a")(pred, gt)[0].item() for term in (losses.CrossfieldAlignLoss, losses.CrossfieldAlign90Loss)]

    assert alignment(angle) == pytest.approx([0, 0], abs=1e-9)
    assert alignment(angle + cmath.pi / 4) == pytest.approx([4, 4], abs=1e-4)


def test_seg_grads_of_a_ramp():
    ramp = 0.1 * torch.arange(5.0).view(1, 1, 5, 1).expand(2, 3, 5, 4)
    pred, _ = losses.ComputeSegGrads("cuda")({"seg": ramp}, {})
    assert pred["seg_grads"].shape == pred["seg_grads_normed"].shape == (2, 3, 2, 5, 4)
    assert pred["seg_grad_norm"][0, 0, :, 0].tolist() == pytest.approx([0.1, 0.2, 0.2, 0.2, 0.1])
    assert pred["seg_grads_normed"][1, 2, :, 2, 3].tolist() == pytest.approx([1, 0], abs=1e-4)


def test_coupling_terms_take_precomputed_gradients(make_batch, reference, assert_matches):
    pred, gt = make_batch()
    expected = reference(pred, gt)
    pred, gt = losses.ComputeSegGrads("cpu")(pred, gt)
    terms = [losses.SegCrossfieldLoss("seg_edge_crossfield", 1), losses.SegEdgeInteriorLoss("seg_edge_interior")]
    values = {term.name: term(pred, gt)[0] for term in terms}
    assert_matches(values, {name: expected[name] for name in values}, pred, 1e-4)


@pytest.fixture(params=["default", "multiloss"])
def any_sum(request, coefs, seg_loss_params):
    if request.param == "default":
        return losses.frame_field_loss()
    return losses.weighted_frame_field_loss(coefs, {**seg_loss_params, "tversky_focal_coef": 1})


def test_every_pixel_ignored(make_batch, any_sum):
    pred, gt = make_batch()
    gt |= {"valid": torch.zeros_like(gt["valid"]), "sizes": torch.zeros_like(gt["sizes"])}
    total = any_sum(pred, gt)[0]
    total.backward()
    assert total == 0
    assert not pred["seg_logits"].grad.any() and not pred["crossfield"].grad.any()


@pytest.mark.parametrize("logit", [-200.0, 0.0, 200.0])
@pytest.mark.parametrize("interior", [0, 1])
@pytest.mark.parametrize("with_logits", [True, False])
def test_flat_prediction_on_no_building_or_only_building(make_batch, any_sum, logit, interior, with_logits):
    _, gt = make_batch()
    gt["gt_polygons_image"].zero_()[:, 0] = interior
    gt["gt_field"].zero_()
    logits, field = (torch.full((2, channels, 9, 12), x, requires_grad=True) for channels, x in ((3, logit), (4, 0.0)))
    pred = {"seg": logits.sigmoid(), "crossfield": field} | ({"seg_logits": logits} if with_logits else {})
    total = any_sum(pred, gt)[0]
    total.backward()
    assert all(x.isfinite().all() for x in (total, logits.grad, field.grad))


def test_targets_under_ignored_pixels_change_nothing(make_batch, any_sum):
    pred, gt = make_batch()
    keys = "gt_polygons_image", "gt_field", "distances", "sizes"
    changed = {key: gt[key].where(gt["valid"][:, None], 0.77) for key in keys}
    assert any_sum(pred, gt)[0] == any_sum(pred, gt | changed)[0]


def test_default_averages_alignment_over_edges(make_batch, reference):
    pred, gt = make_batch()
    edge_share = gt["gt_polygons_image"][:, 1][gt["valid"]].mean()
    expected = reference(pred, gt)["crossfield_align"] / edge_share
    assert losses.frame_field_loss()(pred, gt)[1]["crossfield_align"].item() == pytest.approx(expected.item(), rel=1e-5)


def test_builders_follow_the_models_outputs(make_batch, coefs):
    pred, gt = make_batch()
    edge_only = {"seg_logits": pred["seg_logits"][:, 1:2], "crossfield": pred["crossfield"]}
    whole = losses.weighted_frame_field_loss(coefs)(pred, gt)[1]
    part = losses.weighted_frame_field_loss(coefs, channels=[1])(edge_only, gt)[1]
    assert part["seg_edge_crossfield"] == whole["seg_edge_crossfield"]
    assert set(whole) - set(part) == {"seg_interior_crossfield", "seg_edge_interior"}
    assert list(losses.weighted_frame_field_loss(coefs, crossfield=False).terms) == ["seg", "seg_edge_interior"]
    assert "seg" not in losses.frame_field_loss(channels=0).terms
    assert losses.frame_field_loss().targets == {"gt_polygons_image", "gt_field"}
    assert losses.weighted_frame_field_loss({"seg": 1}, {"use_size": True}).targets == {"gt_polygons_image", "sizes"}


def test_mistakes_are_named(make_batch):
    with pytest.raises(ValueError, match=r"'crossfield_allign'.*'crossfield_align'"):
        losses.weighted_frame_field_loss({"crossfield_allign": 1})
    with pytest.raises(ValueError, match="seg_loss_params has no key 'bce'"):
        losses.weighted_frame_field_loss({"seg": 1}, {"bce": 1})
    pred, gt = make_batch()
    with pytest.raises(ValueError, match="needs 'crossfield'"):
        losses.frame_field_loss()({"seg": pred["seg"]}, gt)
    with pytest.raises(ValueError, match="3 channels of 'gt_polygons_image'"):
        losses.CrossfieldAlign90Loss("a")(pred, gt | {"gt_polygons_image": gt["gt_polygons_image"][:, :2]})
