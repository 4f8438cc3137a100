from math import prod

import cv2
import numpy as np
import pytest
from scipy.spatial import cKDTree

from builders import FunctionBackend, build_model_info
from edgecount.detection import Detector, Tile, fit_proposal_threshold, plan_tiles, plan_windows
from edgecount.detection.windows import crop_resized_window, detect_by_region_growing, merge_window_detections
from edgecount.inference import ProposalStage, TilingConfig
from edgecount.structures import Detections, resize_image

INFO = build_model_info(tiling=TilingConfig(tile_px=336, margin_px=28, align_px=14), animal_px=34)


def count_pixels(tiles):
    return sum(prod(tile.size_wh) for tile in tiles)


def test_isolated_proposal_is_centred_in_the_smallest_window():
    assert plan_windows(np.array([[500.0, 301.0]]), (2000, 1000), INFO) == [
        Tile((458, 259, 542, 343), (486, 287, 514, 315))
    ]


@pytest.mark.parametrize("size_wh", [(3001, 2050), (50, 900), (20, 30), (337, 336)])
@pytest.mark.parametrize("point_count", [0, 1, 7, 300, 20_000])
def test_windows_cover_each_proposal_with_margin_within_the_dense_cost(size_wh, point_count):
    xy = np.random.default_rng(point_count).uniform(0, size_wh, (point_count, 2))
    windows = plan_windows(xy, size_wh, INFO)
    is_covered = np.zeros(size_wh[::-1], bool)
    for window in windows:
        left, top, right, bottom = window.interior_xyxy
        is_covered[top:bottom, left:right] = True
        assert 0 <= window.xyxy[0] <= max(0, left - 28) and window.xyxy[3] >= min(size_wh[1], bottom + 28)
        assert all(side_px % 14 == 0 and side_px <= 336 for side_px in window.size_wh)
    assert all(is_covered[max(0, y - 13) : y + 13, max(0, x - 13) : x + 13].all() for x, y in xy.astype(int))
    assert count_pixels(windows) <= count_pixels(full_tiling := plan_tiles(size_wh, INFO.tiling))
    assert windows == full_tiling or count_pixels(windows) <= point_count * 84**2
    assert len({window.size_wh[0] for window in windows}) <= 5


def test_row_with_growing_gaps_does_not_exceed_the_recursion_limit():
    xy = np.column_stack([np.cumsum(130 + np.arange(1200)), np.full(1200, 200)]).astype(float)
    assert len(plan_windows(xy, (int(xy[-1, 0]) + 100, 400), INFO)) == 1200


@pytest.mark.parametrize("scale_factor", [0.25, 0.6, 1, 1.4, 4])
@pytest.mark.parametrize("xyxy", [(0, 0, 84, 84), (31, 17, 115, 129)])
def test_window_equals_a_crop_of_the_resized_image(scale_factor, xyxy):
    noise = np.random.default_rng(0).integers(0, 256, (600, 500, 3), np.uint8)
    pixels = cv2.normalize(cv2.blur(noise, (5, 5)), None, 0, 255, cv2.NORM_MINMAX)
    expected = resize_image(pixels, scale_factor)[xyxy[1] : xyxy[3], xyxy[0] : xyxy[2]]
    assert np.abs(crop_resized_window(pixels, scale_factor, Tile(xyxy, xyxy)).astype(int) - expected).max() <= 1


def test_merge_keeps_the_best_duplicate_and_both_of_two_adjacent_animals():
    first = Detections.from_arrays([(100, 100), (110, 100), (300, 100)], score=[0.9, 0.5, 0.4])
    second = Detections.from_arrays([(101, 101), (111, 100), (300, 120)], score=[0.8, 0.6, 0.3])
    assert sorted(merge_window_detections([first, second], INFO).score) == [0.3, 0.4, 0.6, 0.9]
    assert len(merge_window_detections([], INFO)) == 0


@pytest.mark.parametrize("animal_count", [40, 900])
@pytest.mark.parametrize("zoom", [1, 1.4])
def test_each_proposed_animal_is_counted_once_although_windows_disagree(animal_count, zoom):
    """The proposal stage finds red blobs, and the second stage green ones, with an offset that varies by window."""
    rng = np.random.default_rng(0)
    cells = rng.permutation(32 * 32)[: animal_count + 10]
    xy = np.column_stack(np.divmod(cells, 32)) * 30 + rng.integers(12, 18, (len(cells), 2))
    impulses = np.zeros((960, 960, 3), np.float32)
    impulses[xy[:, 1], xy[:, 0], 0] = impulses[xy[:animal_count, 1], xy[:animal_count, 0], 1] = 14_000
    pixels = cv2.GaussianBlur(impulses, (0, 0), 3).astype(np.uint8)

    def verify_window(window):
        left, top = np.random.default_rng(window.sum()).integers(0, 7, 2)
        shifted = np.pad(window[..., 1], 3)[top : top + window.shape[0], left : left + window.shape[1]]
        return cv2.blur(shifted - 128.0, (3, 3))[None] / 16

    backend = FunctionBackend(verify_window)
    backend.batch_pixels = 30_000
    proposal_backend = FunctionBackend(lambda tile: tile[None, ..., 0] / 16 - 8.0)
    backend.proposal = ProposalStage(build_model_info(animal_px=17), proposal_backend)
    with Detector(INFO, backend) as detector:
        detections = detector.detect(pixels, zoom)
        assert detector.proposal_detector.info.input_scale == 0.5
        assert len(detector.detect(np.zeros_like(pixels), zoom)) == 0
    assert len(detections) == animal_count
    assert cKDTree(detections.xy).query(xy[:animal_count])[0].max() < 6


def test_region_growing_finds_a_whole_group_from_one_proposal():
    group_xy = np.column_stack([np.arange(300, 1200, 45), 500 + 20 * np.sin(np.arange(20))])
    animals = Detections.from_arrays(np.r_[group_xy, [(1800, 1500)]], score=0.9)
    processed_windows = []

    def find_peaks(windows):
        processed_windows.extend(windows)
        return [animals.select_within(window.xyxy) for window in windows]

    detections = detect_by_region_growing(group_xy[[7]], (2000, 2000), INFO, find_peaks)
    assert sorted(detections.xy.tolist()) == group_xy.tolist()
    assert count_pixels(processed_windows) < 2000**2 / 5


def test_proposal_threshold_retains_the_requested_recall():
    targets = Detections.from_arrays([(100 * index, 0) for index in range(11)])  # the last has no proposal
    proposals = Detections.from_arrays(np.r_[targets.xy[:10] + 3, [(50, 50)]], score=[*np.arange(1, 11) / 11, 0.03])
    assert 1 / 11 < fit_proposal_threshold([proposals], [targets], 10, 0.85) <= 2 / 11
    assert 0.03 < fit_proposal_threshold([proposals], [targets], 10, 1) <= 1 / 11
    assert fit_proposal_threshold([proposals], [targets], 1, 1) == 0.02
