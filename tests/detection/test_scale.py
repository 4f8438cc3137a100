import pytest

from builders import build_model_info
from edgecount.detection import check_scale_options, select_scale
from edgecount.utils import InputError

INFO = build_model_info(animal_px=6, animal_m=0.3, tested_px=(4.24, 12))


@pytest.mark.parametrize(
    ("animal_px", "gsd_m", "expected_factor", "expected_status"),
    [
        (None, None, 1, "unknown"),
        (6.4, None, 1, "tested"),
        (12, None, 0.5, "tested"),
        (None, 0.025, 0.5, "tested"),
        (6, 0.01, 1, "tested"),
        (4.3, None, 2**0.5, "tested"),
        (3, None, 2, "untested"),
        (24, None, 0.25, "untested"),
        (None, 5.0, 4, "untested"),
    ],
)
def test_scale_factor_is_quantized_and_classified(animal_px, gsd_m, expected_factor, expected_status):
    scale = select_scale(INFO, animal_px, gsd_m)
    assert (scale.scale_factor, scale.status) == (pytest.approx(expected_factor), expected_status)


def test_scale_option_is_rejected_if_model_has_no_animal_size():
    with pytest.raises(InputError, match="in metres"):
        check_scale_options(build_model_info(), None, 0.02)
    with pytest.raises(InputError, match="in pixels"):
        check_scale_options(build_model_info(animal_px=None), 20, None)
