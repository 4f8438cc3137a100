"""Each decoder through the real tiler, with a network that computes its output from the pixel values."""

import cv2
import numpy as np
import pytest
from scipy.spatial import cKDTree

from builders import FunctionBackend, build_model_info
from edgecount.detection import Detector, Tile, get_decoder_class
from edgecount.detection.decoders import BoxDecoder, find_local_maxima, sample_density_points
from edgecount.inference import ModelFamily, TilingConfig
from edgecount.structures import Detections, box_iou

BOX_TILING = TilingConfig(tile_px=640, margin_px=64, align_px=32, fixed=True)


def detect_animals(info, network, pixels, zoom=1.0):
    with Detector(info, FunctionBackend(network)) as detector:
        return detector.detect(pixels, zoom)


def draw_dot_grid(side_px, spacing_px, start_px=3):
    """Return an image of single white pixels, and their centres."""
    pixels = np.zeros((side_px, side_px, 3), np.uint8)
    pixels[start_px::spacing_px, start_px::spacing_px] = 255
    return pixels, np.argwhere(pixels[..., 0])[:, ::-1] + 0.5


def predict_logits(tile):
    return tile[None, ..., 0] / 16 - 8.0


def predict_density(tile, bias=0.0):
    return cv2.GaussianBlur(tile[..., 0] / 255, (9, 9), 1.2, borderType=cv2.BORDER_CONSTANT)[None] + bias


def test_every_family_has_a_registered_decoder():
    decoders = {family: get_decoder_class(family) for family in ModelFamily.__args__}
    traits = {family: (decoder.has_scores, decoder.has_boxes) for family, decoder in decoders.items()}
    assert traits == {
        "heatmap": (True, False),
        "classified_heatmap": (True, False),
        "density": (False, False),
        "boxes": (True, True),
        "oriented_boxes": (True, True),
    }


def test_each_peak_is_detected_once_across_seams_without_limit():
    pixels, expected_xy = draw_dot_grid(700, 3)
    detections = detect_animals(build_model_info(), predict_logits, pixels)
    assert len(expected_xy) > 50_000
    assert np.array_equal(detections.xy, expected_xy)


def test_plateau_gives_one_local_maximum():
    heatmap = np.zeros((6, 9), np.float32)
    heatmap[0:2, 0:2] = heatmap[4, 5:9] = 1
    assert len(find_local_maxima(heatmap, np.float32(0.5))[0]) == 2


def test_local_maxima_do_not_wrap_around_rows():
    heatmap = np.zeros((3, 4), np.float32)
    heatmap[0, 3] = 1
    heatmap[1, 0] = 2
    assert np.column_stack(find_local_maxima(heatmap, np.float32(0.5))).tolist() == [[0, 3], [1, 0]]


def test_peak_has_subpixel_position():
    y, x = np.mgrid[:32, :32] * 2 + 1.0
    logits = 3 - ((x - 20.4) ** 2 + (y - 33.5) ** 2) / 8
    detections = detect_animals(build_model_info(), lambda _: logits[None], np.zeros((64, 64, 3), np.uint8))
    assert detections.xy == pytest.approx(np.array([[20.4, 33.5]]), abs=1e-3)


def test_peak_has_one_species_and_uses_that_species_threshold():
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[[10, 20, 30, 40], [10, 20, 30, 40]] = (255, 200, 0), (0, 250, 0), (0, 140, 0), (140, 0, 0)
    info = build_model_info(species=("a", "b"), thresholds={"fp32": (0.5, 0.9)})
    detections = detect_animals(info, lambda tile: tile.transpose(2, 0, 1)[:2] / 16 - 8.0, pixels)
    assert list(zip(detections.xy[:, 0], detections.species, strict=True)) == [(10.5, 0), (20.5, 1), (40.5, 0)]


def test_coordinates_are_in_input_pixels_after_resizing():
    pixels = np.zeros((400, 600, 3), np.uint8)
    pixels[100:104, 500:504] = 255
    detections = detect_animals(build_model_info(input_scale=0.5), predict_logits, pixels, zoom=0.5)
    assert detections.xy.tolist() == [[502, 102]]


def test_density_count_equals_integral_with_one_point_per_animal():
    pixels, expected_xy = draw_dot_grid(400, 11, start_px=6)
    detections = detect_animals(build_model_info("density", threshold=1e-7), predict_density, pixels)
    assert len(detections) == len(expected_xy)
    assert cKDTree(detections.xy).query(expected_xy)[0].max() < 0.2


def test_density_is_rounded_per_image_not_per_tile():
    pixels, dots_xy = draw_dot_grid(640, 64, start_px=30)
    info = build_model_info("density", threshold=1e-7)
    assert len(detect_animals(info, lambda tile: 0.3 * predict_density(tile), pixels)) == round(0.3 * len(dots_xy))


@pytest.mark.parametrize(("threshold", "expected_count"), [(1e-5, 20), (3e-5, 0)])
def test_density_threshold_excludes_background_from_integral(threshold, expected_count):
    pixels = np.zeros((1000, 1000, 3), np.uint8)
    info = build_model_info("density", threshold=threshold)
    assert len(detect_animals(info, lambda tile: predict_density(tile, 2e-5), pixels)) == expected_count


def test_blob_points_are_distributed_along_principal_axis():
    cell_xy = np.column_stack([np.full(30, 7.0), np.arange(30) + 0.5])
    xy, _ = sample_density_points(cell_xy, np.full(30, 0.1), np.array([[7.0, 15.0]]))
    assert xy[np.argsort(xy[:, 1])] == pytest.approx(np.array([[7, 5], [7, 15], [7, 25]]))


@pytest.mark.parametrize(("spacing_px", "side_px"), [(12, 12), (7, 9)])
def test_dense_jittered_boxes_are_detected_once_across_seams(spacing_px, side_px):
    pixels, expected_xy = draw_dot_grid(1298, spacing_px)
    rng = np.random.default_rng(0)

    def predict_boxes(tile):  # two slightly different boxes per animal, as adjacent anchors give
        xy = np.repeat(np.argwhere(tile[..., 0])[:, ::-1] + 0.5, 2, axis=0)
        jitter = rng.uniform(-0.6, 0.6, xy.shape)
        return np.column_stack([xy + jitter, np.full(xy.shape, side_px), rng.uniform(0.6, 1, len(xy))])

    detections = detect_animals(build_model_info("boxes", tiling=BOX_TILING), predict_boxes, pixels)
    assert (640 // spacing_px) ** 2 > 2500
    assert len(detections) == len(expected_xy)
    assert cKDTree(detections.xy).query(expected_xy)[0].max() < 1


@pytest.mark.parametrize("shift_px", [-130, -60, 0, 45, 170])
def test_boxes_larger_than_overlap_are_merged_per_animal(shift_px):
    pixels = np.zeros((1152, 1152, 3), np.uint8)
    expected_xyxy = np.add([(400, 380, 760, 700), (400, 705, 760, 800)], [shift_px, 0, shift_px, 0])
    for value, (left, top, right, bottom) in enumerate(expected_xyxy, 1):
        pixels[top:bottom, left:right] = value

    def predict_boxes(tile):
        regions = [np.argwhere(tile[..., 0] == value)[:, ::-1] for value in (1, 2)]
        return [
            [*(xy.min(0) + xy.max(0) + 1) / 2, *np.ptp(xy, 0) + 1, 0.9] if len(xy) else [0, 0, 1, 1, 0]
            for xy in regions
        ]

    detections = detect_animals(build_model_info("boxes", tiling=BOX_TILING), predict_boxes, pixels)
    assert detections.xyxy == pytest.approx(expected_xyxy)


@pytest.mark.parametrize("block_size", [16, 2048])
def test_nms_equals_brute_force_greedy_nms(monkeypatch, block_size):
    monkeypatch.setattr("edgecount.detection.nms._FIRST_BLOCK_SIZE", block_size)
    rng = np.random.default_rng(0)
    boxes = Detections.from_arrays(rng.uniform(0, 120, (600, 2)), rng.uniform(4, 60, (600, 2)), rng.random(600))
    expected_indices = []
    for index in np.argsort(-boxes.score):
        if not (box_iou(boxes.xyxy[index], boxes.xyxy[expected_indices]) > 0.45).any():
            expected_indices.append(index)
    tile = Tile((-99, -99, 300, 300), (-99, -99, 300, 300))
    assert np.array_equal(BoxDecoder([0]).merge_candidates([(boxes, tile)]).score, boxes.score[expected_indices])


def test_low_score_species_is_retained_among_thousands_of_higher_scores():
    xy = np.mgrid[5:640:10, 5:640:10].reshape(2, -1).T
    rows = np.column_stack([xy, np.full(xy.shape, 8), np.tile([0.99, 0], (len(xy), 1))])
    rows[77, 4:] = 0, 0.51
    info = build_model_info("boxes", ("common", "rare"), tiling=BOX_TILING)
    detections = detect_animals(info, lambda _: rows, np.zeros((640, 640, 3), np.uint8))
    assert np.bincount(detections.species).tolist() == [4095, 1]
