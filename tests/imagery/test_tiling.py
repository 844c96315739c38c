import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagery import Blender, Tiling
from imagery.tiling import spans

sizes = st.integers(2, 300).flatmap(lambda size: st.tuples(st.just(size), st.integers(0, size - 1)))


def blend(tiling, answer, shape):
    whole, blocks = np.full(shape, np.nan, np.float32), []
    with closing(Blender()) as blender:
        for tile in tiling:
            block = blender.add(tile, answer(*tile.window))
            target = whole[:, block.row : tile.rows.handover, block.col : tile.cols.handover]
            assert np.isnan(target).all()
            target[:] = block.maps
            blocks.append(block)
    return whole, blocks


@given(st.integers(1, 3000), sizes)
def test_windows_cover_the_axis_and_stay_inside(length, size_and_overlap):
    size, overlap = size_and_overlap
    found = spans(length, size, overlap)
    assert [span.start for span in found] == [0] + [span.handover for span in found[:-1]]
    assert found[-1].stop == found[-1].handover == length
    assert all(span.start < span.handover and span.stop <= min(span.start + size, length) for span in found)
    assert all(span.stop - span.handover == overlap for span in found[:-1])


def test_windows_are_few_alike_and_on_the_networks_stride():
    assert spans(1024, 1024, 64) == [(0, 1024, 1024)]
    assert spans(2048, 1024, 64) == [(0, 640, 704), (640, 1312, 1376), (1312, 2048, 2048)]
    assert sum(span.stop - span.start for span in spans(20_000, 1024, 64)) == 20_000 + 20 * 64


@pytest.mark.parametrize("overlap", [-1, 64])
def test_a_wrong_overlap_is_refused(overlap):
    with pytest.raises(ValueError, match=rf"overlap \({overlap}\).*window \(64\)"):
        Tiling(100, 100, 64, overlap)


@given(st.integers(1, 90), st.integers(1, 90), st.integers(8, 50), st.floats(0, 0.7))
def test_windows_that_agree_blend_to_exactly_that(height, width, size, share):
    truth = np.random.default_rng(0).random((2, height, width), np.float32)
    tiling = Tiling(height, width, size, int(size * share))
    whole, _ = blend(tiling, lambda row, col, h, w: truth[:, row : row + h, col : col + w].copy(), truth.shape)
    np.testing.assert_array_equal(whole, truth)


def test_windows_that_differ_fade_into_one_another():
    tiling = Tiling(69, 69, 37, 5)
    whole, blocks = blend(
        tiling, lambda row, col, h, w: np.full((1, h, w), row / 16 + col / 32, np.float32), (1, 69, 69)
    )
    ramp = np.r_[np.zeros(32), 0, 0.15625, 0.5, 0.84375, np.ones(33)]  # 3t² − 2t³ at quarters.
    np.testing.assert_allclose(whole[0], 2 * ramp[:, None] + ramp, atol=1e-6)
    np.testing.assert_array_equal(blocks[0].extended, whole[:, :33, :33])


def test_a_window_that_is_left_out_spoils_no_other():
    with closing(Blender()) as blender:
        for index, tile in enumerate(Tiling(100, 100, 40, 8)):
            if index % 2 == 0:
                block = blender.add(tile, np.full((1, *tile.window[2:]), index, np.float32))
                assert (block.maps == index).all()


def test_memory_does_not_grow_with_the_width():
    def peak(width):
        tracemalloc.start()
        with closing(Blender()) as blender:
            for tile in Tiling(400, width, 256, 64):
                blender.add(tile, np.zeros((7, *tile.window[2:]), np.float32))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(20_000) < 1.2 * peak(2000)
