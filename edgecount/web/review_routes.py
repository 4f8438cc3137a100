"""The routes of the review page, and the JSON that it displays. The serializers run in the database's thread."""

import sqlite3
import zlib
from collections.abc import Callable
from functools import lru_cache
from math import ceil
from threading import BoundedSemaphore
from typing import Any, Literal

import numpy as np
from flask import Flask, Response, request
from pydantic import ConfigDict, ValidationError, validate_call

from edgecount import review
from edgecount.media import compute_thumbnail_side_px, encode_jpeg
from edgecount.review import UNDECIDED, LabelExport, ReviewService, ReviewState, SourceLocator, get_frame_animal_px
from edgecount.structures import RgbImage, crop_image, resize_image
from edgecount.utils import InputError
from edgecount.web.server import create_page_app

_PAGE_SIZE = 24  # thumbnails
_MAX_THUMBNAIL_SIDE_PX = 320
_MAX_DECODED_FRAMES = 3
_JPEG_QUALITY = 95
_validate_arguments = validate_call(config=ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True))
ThumbnailOrder = Literal["sample", "score_ascending", "score_descending"]
FrameOrder = Literal["sample", "all"]


def create_review_app(
    service: ReviewService,
    sources: SourceLocator,
    execute: Callable[[Callable[[], Any]], Any],
    export_labels: Callable[[], LabelExport],
    on_change: Callable[[], None],
) -> Flask:
    """Creates the app in which a run is reviewed.

    Args:
        service: Its commands are posted to `/api/<name>`, with their arguments as a JSON object.
        sources: Decodes frames, in the requests' threads.
        execute: Calls a function in the database's thread, once `service` is synchronized, and returns its result.
        export_labels: Exports to the default directory. Any thread may call it.
        on_change: Called after each stored or undone step.

    Returns:
        An app for `serve_app`.
    """
    app = create_page_app("review.html")
    results = service.results
    decode_semaphore = BoundedSemaphore(_MAX_DECODED_FRAMES)
    review_id = str(zlib.crc32(ascii(service.directory).encode()))

    @app.before_request
    def check_review_id() -> None:
        """A tab can outlive its server, and the next server on that port may review another directory."""
        if request.headers.get("X-Review-Id", review_id) != review_id:
            raise InputError("Not stored: this tab belongs to the review of another directory. Reload the page.")

    @lru_cache(_MAX_DECODED_FRAMES)
    def load_frame(frame_index: int) -> RgbImage:
        with decode_semaphore:
            return sources.load_pixels(service.get_frame(frame_index).row)

    @app.get("/frames/<int:frame_index>.jpg")
    def get_frame_image(frame_index: int) -> Response:
        return Response(encode_jpeg(load_frame(frame_index), _JPEG_QUALITY), mimetype="image/jpeg")

    @app.get("/thumbnails/<int:detection_id>.jpg")
    def get_thumbnail_image(detection_id: int) -> Response:
        service.get_animal_index(detection_id)  # validates the ID
        frame = results.frames[int(results.find_frame_offsets(detection_id))]
        side_px = compute_thumbnail_side_px(get_frame_animal_px(results, frame))
        left, top = np.rint(results.detection_xy[detection_id] - side_px / 2).astype(int).tolist()
        try:
            crop = crop_image(load_frame(frame.row.frame_index), (left, top, left + side_px, top + side_px))
            jpeg = encode_jpeg(resize_image(crop, min(1, _MAX_THUMBNAIL_SIDE_PX / side_px)), _JPEG_QUALITY)
        except InputError:
            if not (jpeg := execute(lambda: service.read_thumbnail(detection_id))):
                raise
        return Response(jpeg, mimetype="image/jpeg")

    @app.get("/api/state")
    def get_state() -> Any:
        return {"review_id": review_id, **execute(lambda: _serialize_state(service))}

    @app.get("/api/<any(thumbnails, frames):view>")
    def get_page(view: str) -> Any:
        query: dict[str, Any] = request.args.to_dict()
        serialize_page = serialize_thumbnail_page if view == "thumbnails" else serialize_frame_page
        return execute(lambda: serialize_page(service, **query))

    @app.post("/api/<any(set_verdicts, add_animal, remove_addition, mark_searched, undo_step):command>")
    def run_command(command: str) -> Any:
        arguments = _read_json_object()
        result = execute(lambda: _validate_arguments(getattr(service, command))(**arguments))
        if result.step:
            on_change()
        return {"step": result.step, "message": result.message}

    @app.post("/api/export_labels")
    def run_export() -> Any:
        _read_json_object()
        return {"message": str(export_labels())}

    def handle_error(error: Exception) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 400 if isinstance(error, InputError | ValidationError) else 500

    for error_type in (InputError, ValidationError, OSError, sqlite3.Error):
        app.register_error_handler(error_type, handle_error)
    return app


def _read_json_object() -> dict[str, Any]:
    """Requires the JSON content type, which a cross-site form cannot send."""
    if not isinstance(body := request.get_json(), dict):
        raise InputError("the request body must be a JSON object")
    return body


def _serialize_state(service: ReviewService) -> dict[str, Any]:
    metrics = service.get_metrics()
    return {
        "name": service.directory.name,
        "is_annotation_only": service.is_annotation_only,
        "has_census": service.results.has_census,
        "species_names": service.state.species_names,
        "can_undo_earlier_session": service.find_earlier_session_step() is not None,
        "status_text": metrics.status_text,
        "remaining_counts": {view: getattr(metrics, view).remaining_count for view in ("thumbnails", "frames")},
        "species_metrics": {
            name: {"model_count": species.model_count, "lines": species.format_lines(metrics.status)}
            for name, species in metrics.species.items()
        },
    }


@_validate_arguments
def serialize_thumbnail_page(service: ReviewService, order: ThumbnailOrder, index: int | None = None) -> dict[str, Any]:
    """The default `index` is the first page with an undecided animal."""
    animals = service.thumbnail_orders[order]
    page_count = ceil(len(animals) / _PAGE_SIZE)
    if index is None:
        is_undecided = service.state.verdicts[animals] == UNDECIDED
        index = int(is_undecided.argmax()) // _PAGE_SIZE if is_undecided.any() else page_count
    index = max(0, min(index, page_count - 1))
    animals = animals[index * _PAGE_SIZE :]
    items = [_serialize_thumbnail(service.state, animal) for animal in animals[:_PAGE_SIZE].tolist()]
    prefetch_ids = service.results.best_detection_ids[animals[_PAGE_SIZE : 2 * _PAGE_SIZE]].tolist()
    return {"index": index, "page_count": page_count, "items": items, "prefetch_ids": prefetch_ids}


def _serialize_thumbnail(state: ReviewState, animal: int) -> dict[str, Any]:
    """Return one item of a thumbnail page.

    `higher_score_offsets` locates the counted animals in the thumbnail that have a higher score, which reveals a
    duplicate detection. The offsets are from the centre, as fractions of the thumbnail's side.
    """
    results = state.results
    detection_id = int(results.best_detection_ids[animal])
    xy = results.detection_xy[detection_id]
    score = results.detection_scores[detection_id]
    frame_offset = int(results.find_frame_offsets(detection_id))
    frame = results.frames[frame_offset]
    side_px = compute_thumbnail_side_px(get_frame_animal_px(results, frame))
    offsets = (results.detection_xy[frame.detection_ids] - xy) / side_px
    neighbours = results.animal_indices[frame.detection_ids]
    scores = results.detection_scores[results.best_detection_ids[neighbours]]
    is_higher = (scores > score) | ((scores == score) & (neighbours < animal))
    is_counted = (neighbours >= 0) & (state.current_species[neighbours] >= 0)
    return {
        "detection_id": detection_id,
        "frame_page_index": frame_offset,
        "xy": xy.tolist(),
        "higher_score_offsets": offsets[is_higher & is_counted & (np.abs(offsets) < 0.5).all(axis=1)].tolist(),
        "score": float(score),
        "model_species": int(results.animal_species[animal]),
        "species": int(state.current_species[animal]),
        "is_decided": bool(state.verdicts[animal] != UNDECIDED),
    }


@_validate_arguments
def serialize_frame_page(service: ReviewService, order: FrameOrder, index: int | None = None) -> dict[str, Any]:
    """The default `index` is the first frame, or part, that is not searched."""
    if not (parts := service.frame_orders[order]):
        raise InputError(f"{service.directory}: no frame was examined")
    if index is None:
        index = next((index for index, part in enumerate(parts) if not service.is_searched(*part)), len(parts))
    index = max(0, min(index, len(parts) - 1))
    frame_index, part = parts[index]
    frame = service.get_frame(frame_index)
    return {
        "index": index,
        "page_count": len(parts),
        "frame_index": frame_index,
        "part": part,
        "image_name": review.parse_stored_path(frame.row.image).name,
        "size_wh": frame.size_wh,
        "box": review.get_part_box(service.results, frame_index, part),
        "animal_px": get_frame_animal_px(service.results, frame),
        "is_searched": service.is_searched(frame_index, part),
        "annotations": list(map(vars, review.FrameAnnotations(service.state, frame).list_annotations())),
        "prefetch_frame_index": parts[min(index + 1, len(parts) - 1)][0],
    }
