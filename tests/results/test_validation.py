import pytest

from edgecount.results import assess_validation
from edgecount.storage import FrameRow
from surveys import MODEL


def build_rows(frame_count, detection_count=10, ground=0.0, detections=0.0, **columns):
    columns |= {"unfamiliar_ground": ground, "unfamiliar_detections": detections if detection_count else None}
    return [FrameRow(0, "a.jpg", "used", detection_count, **columns)] * frame_count


IMAGERY = ["unfamiliar_imagery"]
CASES = {
    "familiar": (build_rows(20, ground=0.2, detections=0.1), []),
    "unfamiliar with no detection": (build_rows(20, 0, ground=1), IMAGERY),
    "one unfamiliar image": (build_rows(1, 0, ground=1), IMAGERY),
    "one outlier among four frames": (build_rows(3) + build_rows(1, 1, 1, 1), []),
    "one outlier in an empty flight": (build_rows(30, 0) + build_rows(1, 2, 1, 1), []),
    "a quarter of the frames": (build_rows(15) + build_rows(5, 0, ground=1), IMAGERY),
    "detections only on unfamiliar ground": (build_rows(99, 0) + build_rows(1, 40, 0.1, 0.9), IMAGERY),
    "unfamiliar before take-off": (build_rows(50, 5, 1, 1) + build_rows(5, census_status="registered"), []),
    "untested scale": (build_rows(5, scale_status="untested"), ["untested_scale"]),
    "estimated within the tested range": (build_rows(5, scale_status="estimated", animal_px=9), []),
    "estimated below the tested range": (build_rows(5, scale_status="estimated", animal_px=8), ["untested_scale"]),
    "unknown scale throughout": (build_rows(5, 0, scale_status="unknown"), ["unknown_scale"]),
    "unknown scale in empty frames": (build_rows(50, 0, scale_status="unknown") + build_rows(5), []),
    "unknown scale of many animals": (build_rows(2, scale_status="unknown") + build_rows(5), ["unknown_scale"]),
}


@pytest.mark.parametrize(("rows", "expected_reasons"), CASES.values(), ids=CASES)
def test_the_verdict_follows_the_frames_and_the_detections(rows, expected_reasons):
    validation = assess_validation(MODEL, rows)
    assert validation.reasons == expected_reasons
    assert validation.status == ("unvalidated" if expected_reasons else "validated")


def test_fractions_weight_each_frame_by_its_detections_and_omit_unsampled_frames():
    validation = assess_validation(MODEL, build_rows(3) + build_rows(1, 90, 1, 0.5) + build_rows(9, 0, ground=None))
    assert (validation.checked_frames, validation.unfamiliar_frame_fraction) == (4, 0.25)
    assert validation.unfamiliar_detection_fraction == 45 / 120
    assert "25% of the frames and 38% of the detections are unlike" in validation.format_text()


def test_a_two_stage_estimate_that_resizes_and_a_custom_threshold_are_unvalidated():
    for scale_factor, expected_reasons in (1, []), (2, ["imprecise_scale"]):
        rows = build_rows(5, scale_status="estimated", scale_factor=scale_factor)
        assert assess_validation(MODEL | {"is_two_stage": True}, rows).reasons == expected_reasons
        assert assess_validation(MODEL | {"has_custom_threshold": True}, rows).reasons == ["custom_threshold"]


def test_a_model_without_an_animal_size_gets_the_import_command_as_advice():
    validation = assess_validation(MODEL | {"animal_px": None}, build_rows(5, scale_status="unknown"))
    assert validation.reasons == ["no_model_scale"]
    assert "edgecount import FILE --animal-px" in validation.format_text()
    assert "give --animal-px" not in validation.format_text()


def test_a_general_or_unchecked_model_is_never_validated():
    general = assess_validation(MODEL | {"is_general": True}, build_rows(5))
    assert general.status == "unvalidated" and "your species" in general.format_text()
    assert "edgecount review" in general.format_text() and "edgecount adapt" in general.format_text()
    assert assess_validation(MODEL, build_rows(5, ground=None, detections=None)).status == "unchecked"
    assert assess_validation(MODEL, []).status == "unchecked"
    assert assess_validation(None, build_rows(5)) is None
