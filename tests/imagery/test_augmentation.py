import math
from types import SimpleNamespace

import kornia.augmentation as K
import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from kornia.augmentation.auto import AutoAugment, RandAugment, TrivialAugment
from torch import nn

from imagery import IGNORE, BatchAugmentation

SIDE = 64
MATRIX_WARPS = {
    "horizontal": lambda: K.RandomHorizontalFlip(p=1),
    "vertical": lambda: K.RandomVerticalFlip(p=1),
    "quarter": lambda: K.RandomRotation90((1, 3), p=1),
    "rotation": lambda: K.RandomRotation(180.0, p=1),
    "affine": lambda: K.RandomAffine(60.0, (0.1, 0.1), (0.8, 1.3, 0.8, 1.3), 15.0, p=1),
    "shear": lambda: K.RandomShear((-20.0, 20.0), p=1),
    "translate": lambda: K.RandomTranslate((-0.2, 0.2), (-0.2, 0.2), p=1),
    "perspective": lambda: K.RandomPerspective(0.5, p=1),
    "crop": lambda: K.RandomCrop((40, 48)),
    "padded crop": lambda: K.RandomCrop((64, 70), padding=9),
    "centre crop": lambda: K.CenterCrop((41, 50)),
    "resized crop": lambda: K.RandomResizedCrop((56, 72), scale=(0.5, 1.0)),
    "resize": lambda: K.Resize((80, 56), align_corners=False),
    "longest side": lambda: K.LongestMaxSize(90),
    "pad": lambda: K.PadTo((70, 80)),
}
TRACED_WARPS = {
    "elastic": lambda: K.RandomElasticTransform((31, 31), (12.0, 12.0), p=1),
    "thin plate": lambda: K.RandomThinPlateSpline(p=1),
    "fisheye": lambda: K.RandomFisheye(*torch.tensor([[-0.1, 0.1], [-0.1, 0.1], [2.0, 2.5]]), p=1),
    "grid": lambda: K.RandomGridDistortion(p=1),
}
WARPS = MATRIX_WARPS | TRACED_WARPS


def augmentation(*operations, bands=3, low=0.0, high=255.0):
    torch.manual_seed(1)
    return BatchAugmentation(
        operations, SimpleNamespace(band_names="b" * bands, low=[low] * bands, high=[high] * bands)
    ).to("cpu")


def coordinates(count=4, height=SIDE, width=SIDE):
    """An image whose bands are each pixel's row, column and 1, so that an output shows where it came from."""
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([rows, columns, torch.ones_like(rows)]).float().repeat(count, 1, 1, 1)


def wall_batch(degrees=30.0, count=4, height=SIDE, width=SIDE):
    angle, image = math.radians(degrees), coordinates(count, height, width)
    mask = torch.tensor([0, 3, IGNORE])[torch.randint(3, (count, height, width))]
    return {
        "image": image,
        "mask": mask,
        "valid": mask != IGNORE,
        "gt_polygons_image": image / SIDE,
        "gt_field": torch.tensor([math.cos(angle), math.sin(angle)]).view(2, 1, 1).repeat(count, 1, height, width),
        "distances": torch.full((count, 1, height, width), 10.0),
        "sizes": torch.where(mask == 3, 0.01, 1.0)[:, None],
    }


def degrees_of(field):
    return torch.rad2deg(torch.atan2(field[:, 1], field[:, 0])) % 180


def identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def transpose():
    return nn.Sequential(K.RandomRotation90((1, 1), p=1), K.RandomVerticalFlip(p=1))


@pytest.mark.parametrize(
    ("warp", "move", "degrees"),
    [
        (MATRIX_WARPS["horizontal"], lambda x: x.flip(-1), 150),
        (MATRIX_WARPS["vertical"], lambda x: x.flip(-2), 150),
        (lambda: K.RandomRotation90((1, 1), p=1), lambda x: x.rot90(1, (-2, -1)), 120),
        (lambda: K.RandomRotation((180.0, 180.0), p=1), lambda x: x.flip(-2, -1), 30),
        (transpose, lambda x: x.mT, 60),
    ],
)
def test_flips_and_turns_are_exact_and_turn_a_wall_at_30_degrees(warp, move, degrees):
    batch = wall_batch()
    batch["image"][:, :, 5:9, 20:30] = torch.nan
    out = augmentation(warp())(batch)
    assert (degrees_of(out.pop("gt_field")) - degrees).abs().max() < 1e-4
    identical(out, {key: move(batch[key]) for key in out})


@pytest.mark.parametrize("name", WARPS)
def test_the_image_moves_as_kornia_moves_it(name):
    operation, image = WARPS[name](), coordinates()
    draw, drawn = operation.forward_parameters, []
    operation.forward_parameters = lambda shape: drawn.append(draw(shape)) or drawn[-1]
    ours = augmentation(operation)({"image": image})["image"]
    theirs = operation(image, *drawn)  # A flip has nothing to draw.
    assert ours.shape == theirs.shape
    ground = (theirs[:, 2:] > 0.9999).expand_as(ours) & ~ours.isnan()
    assert ground.sum() > 0.97 * 3 * (theirs[:, 2] > 0.9999).sum()
    assert (ours - theirs)[ground].abs().max() < 0.01
    assert ours[:, 0][theirs[:, 2] < 0.2].isnan().all()


@pytest.mark.parametrize("name", WARPS)
def test_targets_come_from_where_the_image_came_from(name):
    batch = wall_batch()
    out = augmentation(WARPS[name]())(batch)
    empty, source = out["image"][:, 0].isnan(), out["image"][:, :2].nan_to_num()
    rows, columns = source.round().long().unbind(1)
    clear = ~empty & ((source % 1 - 0.5).abs() > 1e-3).all(1)
    identical(out["mask"][clear], batch["mask"][torch.arange(4).view(-1, 1, 1), rows, columns][clear])
    identical(out["valid"], out["mask"] != IGNORE)
    assert (out["mask"][empty] == IGNORE).all()
    torch.testing.assert_close(out["gt_polygons_image"], out["image"].nan_to_num() / SIDE)
    torch.testing.assert_close(out["gt_field"].norm(dim=1), (~empty).float())
    identical(out["sizes"][:, 0] < 1, out["mask"] == 3)
    assert out["distances"].isfinite().all()


@pytest.mark.parametrize("name", WARPS)
@pytest.mark.parametrize("mask_type", [torch.uint8, torch.int64])
def test_a_mask_keeps_its_values_and_type_beside_a_bf16_image(name, mask_type):
    batch = wall_batch()
    plain = augmentation(WARPS[name]())(batch)
    with torch.autocast("cpu", torch.bfloat16):
        out = augmentation(WARPS[name]())({"image": batch["image"].bfloat16(), "mask": batch["mask"].to(mask_type)})
    assert set(out) == {"image", "mask"}
    assert set(out["mask"].unique().tolist()) == {0, 3, IGNORE}
    identical(out, {"image": plain["image"].bfloat16(), "mask": plain["mask"].to(mask_type)})


def draw_targets(corners, size):
    """Interior, tangent and distance to the outline of a polygon given as (row, column), and the walls' middles."""
    points = shapely.points(*np.mgrid[: size[0], : size[1]])
    starts, ends = corners, np.roll(corners, -1, 0)
    distances = np.stack(
        [shapely.distance(shapely.LineString(wall), points) for wall in zip(starts, ends, strict=True)]
    )
    tangents = (ends - starts) / np.linalg.norm(ends - starts, axis=1, keepdims=True)
    nearest, second = np.sort(distances, 0)[:2]
    interior = shapely.contains(shapely.Polygon(corners), points)
    arrays = interior, tangents[distances.argmin(0)].transpose(2, 0, 1), nearest, second > 5
    return tuple(torch.from_numpy(array) for array in arrays)


@pytest.mark.parametrize("name", MATRIX_WARPS)
def test_targets_equal_those_rebuilt_from_the_warped_polygon(name):
    house = shapely.get_coordinates(shapely.affinity.rotate(shapely.box(15, 19, 48, 43), 30))[:-1]
    interior, tangents, distance, _ = draw_targets(house, (SIDE, SIDE))
    signs = torch.randint(2, (SIDE, SIDE)) * 2 - 1
    batch = {"image": coordinates(1), "mask": interior[None].long(), "gt_field": tangents * signs * (distance < 1.5)}
    batch["gt_field"] = batch["gt_field"][None].float()
    operation = MATRIX_WARPS[name]()
    out = augmentation(operation)(batch)
    torch.manual_seed(1)
    corners = torch.from_numpy(house[:, ::-1].copy()).float()[None]
    _, corners = K.AugmentationSequential(operation, data_keys=["input", "keypoints"])(batch["image"], corners)
    interior, tangents, distance, mid_wall = draw_targets(corners[0].flip(1).double().numpy(), out["mask"].shape[1:])
    clear, wall = (distance > 1.1) & (out["mask"][0] != IGNORE), (distance < 0.7) & mid_wall
    identical(out["mask"][0][clear], interior[clear].long())
    assert wall.sum() > 30
    assert (out["gt_field"][0] * tangents).sum(0).abs()[wall].min() > math.cos(math.radians(1))


@pytest.mark.parametrize("name", [*TRACED_WARPS, "mirror"])
def test_tangents_follow_the_stripes_of_a_freely_warped_image(name):
    mirror = {"mirror": lambda: K.RandomAffine(40.0, scale=(0.6, 0.7), padding_mode="reflection", p=1)}
    out = augmentation((TRACED_WARPS | mirror)[name]())(wall_batch())
    across = out["image"][:, 1] * math.cos(math.radians(30)) - out["image"][:, 0] * math.sin(math.radians(30))
    normal = nn.functional.normalize(torch.stack(torch.gradient(across, dim=(1, 2)), 1))
    error = (normal * out["gt_field"]).sum(1).abs()
    assert error[~error.isnan()].quantile(0.8) < math.sin(math.radians(2))
    assert name != "mirror" or out["image"].isnan().float().mean() < 0.02


def test_the_field_covers_the_whole_interpolated_edge():
    edge = torch.zeros(1, 3, SIDE, SIDE)
    edge[:, :, 30] = 1
    batch = {"image": edge, "gt_polygons_image": edge, "gt_field": edge[:, :2] * torch.tensor([0, 1]).view(2, 1, 1)}
    out = augmentation(K.RandomRotation((25.0, 25.0), p=1))(batch)
    torch.testing.assert_close(out["gt_field"].norm(dim=1), (out["gt_polygons_image"][:, 1] > 0).float())


def test_empty_corners_are_ignored_and_gaps_do_not_grow():
    image, mask = torch.ones(1, 3, SIDE, SIDE), torch.zeros(1, SIDE, SIDE, dtype=torch.long)
    image[..., 20:30, 20:30], mask[..., 20:30, 20:30] = torch.nan, IGNORE
    out = augmentation(K.RandomRotation((45.0, 45.0), p=1))({"image": image, "mask": mask})
    assert (out["mask"][0, :: SIDE - 1, :: SIDE - 1] == IGNORE).all()
    identical(out["image"].isnan().any(1), out["mask"] == IGNORE)
    assert (out["image"].nan_to_num(1) - 1).abs().max() < 1e-6  # No dark rim.


@pytest.mark.parametrize(
    ("warp", "distance", "share"),
    [
        (lambda: K.RandomAffine(0.0, scale=(2.0, 2.0), p=1), 20, 0.04),
        (lambda: K.Resize((128, 128), align_corners=False), 20, 0.01),
        (lambda: K.RandomCrop((32, 32)), 10, 0.04),
    ],
)
def test_distances_and_sizes_follow_the_scale(warp, distance, share):
    out = augmentation(warp())(wall_batch())
    assert out["distances"].unique().tolist() == pytest.approx([distance] * len(out["distances"].unique()))
    torch.testing.assert_close(out["sizes"][:, 0], torch.where(out["mask"] == 3, share, 1.0))


def test_successive_warps_are_resampled_once():
    batch = wall_batch()
    there, back = K.RandomRotation((33.0, 33.0), p=1), K.RandomRotation((-33.0, -33.0), p=1)
    identical(augmentation(there, back)(batch), batch)


class Rearrange(K.GeometricAugmentationBase2D):
    def __init__(self, matrix):
        super().__init__(p=1)
        self.matrix = matrix

    def compute_transformation(self, image, params, flags):
        return self.matrix.to(image).expand(len(image), 3, 3)


@given(st.booleans(), *[st.sampled_from([-1, 1])] * 2, *[st.integers(-12, 20)] * 2)
def test_copying_and_resampling_agree_on_whole_pixel_moves(swap, x_sign, y_sign, x, y):
    matrix = torch.tensor([[x_sign, 0, x], [0, y_sign, y], [0, 0, 1.0]])[:, [1, 0, 2] if swap else [0, 1, 2]]
    nudged = matrix + torch.tensor([[0, 0, 0.002], [0, 0, 0], [0, 0, 0]])
    batch = wall_batch(count=1, height=9, width=14)
    copied, resampled = (augmentation(Rearrange(m))(batch) for m in (matrix, nudged))
    for out in copied, resampled:
        out["gt_field"] = out["gt_field"] * out["gt_field"][:, :1].sign()
    torch.testing.assert_close(copied, resampled, atol=0.01, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "operation",
    [K.RandomHorizontalFlip(), K.RandomRotation((10.0, 80.0)), K.RandomThinPlateSpline(), K.RandomInvert()],
    ids=lambda operation: type(operation).__name__,
)
def test_samples_are_drawn_one_by_one_from_the_global_seed_and_the_input_is_kept(operation):
    batch = wall_batch(count=64, height=8, width=8) | {"label": torch.arange(64)}
    before = {key: value.clone() for key, value in batch.items()}
    out = augmentation(operation)(batch)
    untouched = (out["image"] == batch["image"]).flatten(1).all(1)
    assert 16 < untouched.sum() < 48
    identical(out["gt_field"][untouched], batch["gt_field"][untouched])
    identical(out, augmentation(operation)(batch))
    identical(batch, before)
    assert out["label"] is batch["label"]


@pytest.mark.parametrize("name", [*WARPS, "transpose", "shift"])
def test_working_in_place_gives_the_same_batch(name):
    shift = torch.tensor([[1, 0, 3], [0, 1, 2], [0, 0, 1.0]])
    warp = (WARPS | {"transpose": transpose, "shift": lambda: Rearrange(shift)})[name]
    batch, operations = wall_batch(), (K.RandomVerticalFlip(), K.ColorJitter(0.3, p=0.5), warp())
    expected = augmentation(*operations)(batch)
    augment = augmentation(*operations)
    augment.inplace = True
    identical(augment(batch), expected)


@given(st.sampled_from([1, 3, 5]), st.sampled_from([None, (0, 1), (1, 0), (1,), (2,)]), st.integers(0, 99))
def test_our_quick_brightness_and_contrast_are_kornias(bands, order, seed):
    class Plain(K.ColorJitter): ...

    image = torch.rand(3, bands, 5, 7, generator=torch.Generator().manual_seed(seed)) * 300
    outs = []
    for kind in K.ColorJitter, Plain:
        augment = augmentation(kind(0.6, 0.6, order=order if bands != 3 else None), bands=bands, low=seed % 2 * 20)
        torch.manual_seed(seed)
        outs.append(augment({"image": image})["image"])
    torch.testing.assert_close(*outs, atol=1e-3, rtol=0)


def test_same_on_batch_is_kept():
    augment, image = augmentation(K.RandomInvert(same_on_batch=True)), torch.zeros(8, 3, 4, 4)
    assert {tuple(augment({"image": image})["image"].unique().tolist()) for _ in range(12)} == {(0,), (255,)}


class Brighten(nn.Module):
    def forward(self, image):
        self.seen = image.min().item(), image.max().item()
        return (image + 0.1).clamp(0, 1)


def test_colour_operations_see_0_to_1_and_values_beyond_survive():
    operation, image = Brighten(), torch.tensor([500.0, 1000, 2000, 3000, 60000, torch.nan]).view(1, 1, 1, 6)
    out = augmentation(operation, bands=1, low=1000, high=3000)({"image": image})["image"]
    assert operation.seen == (0, 1)
    assert out.flatten().tolist() == pytest.approx([700, 1200, 2200, 3000, 60000, math.nan], nan_ok=True)


@pytest.mark.parametrize("bands", [1, 3, 6])
def test_brightness_and_contrast_by_hand_with_gaps_left_out_of_the_mean(bands):
    image = torch.tensor([40.0, 80, torch.nan, torch.nan]).repeat(2, bands, 1, 1)
    image[1] = torch.nan
    out = augmentation(K.ColorJitter((1.5, 1.5), (0.5, 0.5)), bands=bands)({"image": image})["image"]
    torch.testing.assert_close(out, image * 0.75 + 45, equal_nan=True, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "blur", [K.RandomBoxBlur(p=1), K.RandomGaussianBlur((3, 3), (1.0, 1.0), p=1), K.RandomMedianBlur(p=1)]
)
def test_a_value_beyond_the_range_is_blurred_whole(blur):
    image = torch.zeros(1, 1, 9, 9)
    image[..., 3:6, 3:6] = 9000
    torch.testing.assert_close(augmentation(blur, bands=1)({"image": image})["image"], blur(image), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "operation",
    [
        K.RandomHue((-0.1, 0.1), p=0.01),
        K.RandomSaturation((0.5, 1.5)),
        K.ColorJitter(0.1, hue=0.1),
        K.ColorJiggle(saturation=0.2),
        K.RandomPlanckianJitter(),
        K.RandomRGBShift(),
        K.ImageSequential(K.RandomJPEG()),
    ],
    ids=lambda operation: type(operation).__name__,
)
def test_an_rgb_operation_on_six_bands_is_refused(operation):
    with pytest.raises(ValueError, match=r"(Random|Color)\w+ works on 3 bands \(RGB\), but the imagery has 6"):
        augmentation(operation, bands=6)
    assert augmentation(operation)({"image": coordinates()})["image"].isfinite().all()


class SometimesFlip(nn.Module):
    def forward(self, image):
        return image.flip(-1) if torch.rand(()) < 0.3 else image


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (K.RandomMixUpV2(), "RandomMixUpV2.*mixup_alpha"),
        (K.AugmentationSequential(K.RandomJigsaw()), "RandomJigsaw.*different targets"),
        (K.Normalize(0.5, 0.2), "Normalize.*after augmentation"),
        (K.RandomHorizontalFlip3D(), "volumes"),
        (SometimesFlip(), "SometimesFlip moves pixels"),
        (nn.AvgPool2d(2), "AvgPool2d moves pixels"),
        ("flip", "not a kornia augmentation"),
    ],
)
def test_what_would_leave_the_targets_behind_is_refused(operation, message):
    with pytest.raises(ValueError, match=message):
        augmentation(operation)


def test_a_mask_of_another_size_is_refused():
    with pytest.raises(ValueError, match=r"mask has shape \(4, 8, 8\)"):
        augmentation(K.RandomHorizontalFlip())({"image": coordinates(), "mask": torch.zeros(4, 8, 8)})


def test_building_draws_nothing():
    operations = K.ColorJitter(0.2), Brighten(), nn.AvgPool2d(5, 1, 2)
    augmentation(*operations)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(1).get_state())


def test_a_container_picks_its_members():
    flips = K.AugmentationSequential(K.RandomHorizontalFlip(p=1), K.RandomVerticalFlip(p=1), random_apply=1)
    augment, image = augmentation(flips), coordinates(1, 2, 2)
    corners = {tuple(augment({"image": image})["image"][0, :2, 0, 0].tolist()) for _ in range(16)}
    assert corners == {(0, 1), (1, 0)}


@pytest.mark.parametrize("policy", [lambda: RandAugment(2, 10), AutoAugment, TrivialAugment])
def test_policies_move_the_mask_too(policy):
    augment = augmentation(policy())
    batch = {"image": coordinates(2, 16, 16), "mask": torch.zeros(2, 16, 16, dtype=torch.long)}
    outs = [augment(batch) for _ in range(40)]
    assert any((out["mask"] == IGNORE).any() for out in outs)
    for out in outs:
        identical(out["image"].isnan().any(1), out["mask"] == IGNORE)


@pytest.mark.cuda
def test_a_gpu_gives_the_same_batch():
    batch, operations = wall_batch(), (K.RandomHorizontalFlip(), K.RandomRotation(90.0), K.ColorJitter(0.2, 0.2))
    expected = augmentation(*operations)(batch)
    out = augmentation(*operations).cuda()({key: value.cuda() for key, value in batch.items()})
    assert (out["mask"].cpu() != expected["mask"]).float().mean() < 1e-3
    assert (out["image"].cpu() - expected["image"]).abs().nanmean() < 1e-2
