"""Concurrent tabs and repeated input must not change or invent decisions."""

import socket

import pytest

import edgecount
from browser import chromium, page  # noqa: F401
from builders import write_image
from edgecount.review import REJECTED, UNDECIDED
from edgecount.structures import Detections
from review_page import ReviewPageDriver
from reviewers import load_review_state
from surveys import write_count_run


def write_run(directory):
    image = write_image(directory / "a.jpg", size_wh=(1000, 600))
    detections = [Detections.from_arrays([(40 * index + 50, 100) for index in range(20)])] * 4
    return write_count_run(directory / "out", detections, images=[image] * 4)


@pytest.fixture
def run_directory(tmp_path):
    return write_run(tmp_path)


@pytest.fixture(params=["one server", "two servers"])
def tabs(request, page, run_directory):  # noqa: F811
    with edgecount.open_review(run_directory) as first, edgecount.open_review(run_directory) as second:
        second_url = first.url if request.param == "one server" else second.url
        yield ReviewPageDriver(page, first.url), ReviewPageDriver(page.context.new_page(), second_url)


@pytest.fixture
def driver(page, run_directory):  # noqa: F811
    with edgecount.open_review(run_directory) as review:
        yield ReviewPageDriver(page, review.url)


def test_stale_bulk_actions_preserve_other_tabs_rejections(tabs, run_directory):
    first, second = tabs
    first.press(*"rrrr")
    second.click("#confirm")
    verdicts = load_review_state(run_directory).verdicts
    assert ((verdicts == REJECTED).sum(), (verdicts == 0).sum()) == (4, 20)
    assert "Another tab had decided 4" in second.page.inner_text("#message")

    first.press("f")
    second.press("f")
    first.drag(next(annotation["xy"] for annotation in first.get_annotations() if annotation["species"] == 0))
    second.press("Shift+L", "Enter")
    assert (load_review_state(run_directory).verdicts == REJECTED).sum() == 5


def test_animal_added_in_both_tabs_is_stored_once(tabs, run_directory):
    first, second = tabs
    first.press("f")
    second.press("f")
    first.drag((300, 400))
    second.drag((311, 404))
    assert len(load_review_state(run_directory).additions) == 1 and "Not added" in second.page.inner_text("#message")
    second.drag((311, 404))  # with the first addition displayed, this is a neighbour
    first.drag((700, 400))  # from a stale page, but far from the addition that it does not show
    assert len(load_review_state(run_directory).additions) == 3
    first.drag((300, 400))
    second.drag((300, 400))  # removing it twice removes no other
    assert load_review_state(run_directory).added_xy[:, 0] == pytest.approx([311, 700], abs=2)


def test_undo_reverts_only_this_tabs_decisions_after_reload(tabs, run_directory):
    first, second = tabs
    first.press("r")
    second.press("ArrowRight", "a")
    first.page.reload()
    first.wait_until_idle()
    first.press("u", "u")
    verdicts = load_review_state(run_directory).verdicts
    assert verdicts[verdicts != UNDECIDED].tolist() == [0] and first.page.is_disabled("#undo")


def test_undo_reverts_step_of_earlier_session(page, run_directory):  # noqa: F811
    for keys in ("rr", "u"):
        with edgecount.open_review(run_directory) as review:
            ReviewPageDriver(page.context.new_page(), review.url).press(*keys)
    assert (load_review_state(run_directory).verdicts == REJECTED).sum() == 1


def test_stale_tab_cannot_write_to_next_review_on_same_port(page, tmp_path):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with edgecount.open_review(write_run(tmp_path / "first"), port=port) as review:
        driver = ReviewPageDriver(page, review.url)
    with edgecount.open_review(write_run(tmp_path / "second"), port=port) as review:
        assert review.url == page.url
        driver.press("Enter")
        assert "another directory" in page.inner_text("#message") and review.get_metrics().status == "unreviewed"


@pytest.mark.parametrize("view_key", ["g", "f"])
def test_repeated_confirmation_does_not_accept_next_page(driver, view_key):
    driver.press(view_key)
    driver.click("#confirm")
    driver.click("#confirm", delay_ms=200)
    driver.press("Enter", delay_ms=200)
    assert driver.page.inner_text("#position") == "2 of 4" and "Not confirmed" in driver.page.inner_text("#message")
    driver.click("#confirm")
    assert driver.page.inner_text("#position") == "3 of 4"


def test_double_click_is_one_decision(driver, run_directory):
    box = driver.page.locator("figure").first.bounding_box()
    mouse = driver.page.mouse

    def double_click():
        for click_count in (1, 2):
            mouse.down(click_count=click_count)
            mouse.up(click_count=click_count)
            driver.wait_until_idle()

    mouse.move(box["x"] + 20, box["y"] + 20)
    double_click()
    driver.press("f")
    driver.move_mouse(300, 400)
    double_click()
    state = load_review_state(run_directory)
    assert ((state.verdicts == REJECTED).sum(), len(state.additions)) == (1, 1)
