"""The commands of a review session, which validate decisions and store them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from edgecount.media import find_images, read_image_size
from edgecount.results import FlightResults, StoredFrame
from edgecount.review.frame_annotations import FrameAnnotations, get_frame_animal_px
from edgecount.review.metrics import ReviewMetrics, compute_review_metrics
from edgecount.review.sampling import ReviewSample, count_parts, find_counted_detections, is_inside_box
from edgecount.review.state import REJECTED, UNDECIDED, ReviewState
from edgecount.storage import Decision, FlightDatabase, FrameResult, FrameRow, RunMetadata
from edgecount.structures import Detections
from edgecount.utils import InputError, Progress, normalize_name

logger = logging.getLogger(__name__)

ANNOTATION_DATABASE_NAME = "labelling.db"
_SAME_POSITION_PX = 1e-3


def update_annotation_database(directory: Path, progress: Progress) -> Path:
    """Stores a directory of images as a run without detections, so that it can be annotated.

    Args:
        directory: Its new images are added with relative paths, so that the directory can be moved.
        progress: Receives a note for each unreadable image.

    Returns:
        The path of the database.
    """
    images = [path.relative_to(directory).as_posix() for path in find_images([directory])]
    with FlightDatabase.create(directory / ANNOTATION_DATABASE_NAME, (), RunMetadata(command="review")) as database:
        stored_images = {row.image for row in database.iter_frame_rows()}
        for image in (image for image in images if image not in stored_images):
            try:
                width, height = read_image_size(directory / image)
            except InputError as error:
                progress.note(f"Skipped {error}")
                continue
            row = FrameRow(database.get_next_frame_index(), image, "used", 0, width_px=width, height_px=height)
            database.add_frame(FrameResult(row, Detections.from_arrays()))
        database.commit()
    return directory / ANNOTATION_DATABASE_NAME


@dataclass(frozen=True)
class CommandResult:
    step: int | None  # the step that was stored or undone; None if nothing changed
    message: str | None = None  # for the reviewer, if part of the request was not applied


class ReviewService:
    """Stores decisions, and keeps `state` current. Use it only in the thread that opened `database`.

    The web API validates each request against the signature of its command. A command raises InputError for a frame
    or a detection that is not part of the count, and for an empty species name.

    Args:
        directory: The directory that contains the database.
        database: An open flight database, or an annotation database.
    """

    def __init__(self, directory: Path, database: FlightDatabase) -> None:
        self.directory = directory
        self._database = database
        self.results = FlightResults(database)
        self.sample = ReviewSample(self.results)
        self.is_annotation_only = self.results.metadata.command == "review"
        self._metrics: ReviewMetrics | None = None
        self._initial_step = database.get_last_review_step()
        self._reload_state()

    def synchronize(self) -> None:
        """Reads the decisions that another process has stored."""
        if self._database.get_data_version() != self._data_version:
            logger.debug("Another connection changed the database in %s; reloading the decisions", self.directory)
            self._reload_state()

    def get_metrics(self) -> ReviewMetrics:
        self._metrics = self._metrics or compute_review_metrics(self.state, self.sample)
        return self._metrics

    @cached_property
    def thumbnail_orders(self) -> dict[str, NDArray[np.intp]]:
        """Animal indices, by the name of the order."""
        by_score = np.argsort(self.results.detection_scores[self.results.best_detection_ids], kind="stable")
        return {"sample": self.sample.animal_order, "score_ascending": by_score, "score_descending": by_score[::-1]}

    @cached_property
    def frame_orders(self) -> dict[str, Sequence[tuple[int, int | None]]]:
        """Frame indices with part indices (None for a whole frame), by the name of the order."""
        whole_frames = [(frame.row.frame_index, None) for frame in self.results.frames]
        return {"sample": self.sample.frame_order, "all": whole_frames}

    def is_searched(self, frame_index: int, part: int | None) -> bool:
        return all((frame_index, index) in self.state.searched_parts for index in self._list_parts(frame_index, part))

    def set_verdicts(
        self,
        verdicts: Sequence[tuple[int, str | None]],
        is_sampled: bool = False,
        preserve: Literal["decided", "rejected"] | None = None,
    ) -> CommandResult:
        """Accepts, relabels or rejects detections.

        Args:
            verdicts: Pairs of a detection ID and a species name, or None to reject the detection.
            is_sampled: Whether they were shown as part of the random sample.
            preserve: The existing verdicts that a bulk action must not replace. Its page may predate them.
        """
        decisions = []
        for detection_id, name in verdicts:
            verdict = self.state.verdicts[self.get_animal_index(detection_id)]
            if (preserve == "decided" and verdict != UNDECIDED) or (preserve == "rejected" and verdict == REJECTED):
                continue
            decisions.append(Decision("judge", detection_id, name and self._resolve_name(name), is_sampled=is_sampled))
        preserved_count = len(verdicts) - len(decisions)
        message = f"Another tab had decided {preserved_count} of those animals; its decisions are kept."
        return CommandResult(self._store_step(decisions), message if preserved_count else None)

    def add_animal(
        self,
        frame_index: int,
        xy: tuple[float, float],
        species: str,
        wh: tuple[PositiveFloat, PositiveFloat] | None = None,
        detection_id: int | None = None,
        visible_addition_ids: Sequence[int] | None = None,
        tolerance_px: NonNegativeFloat = 0.0,
    ) -> CommandResult:
        """Stores a missed animal, unless it duplicates an earlier addition.

        Args:
            frame_index: The frame in which it is marked.
            xy: Its position, in the frame's pixels.
            species: The species name.
            wh: The size of its box in pixels, if it has one.
            detection_id: Its detection, if it has one on a track that the census did not confirm.
            visible_addition_ids: The additions that the page shows; None for all. Any other addition within one
                animal length of `xy` is taken to be the same animal.
            tolerance_px: A lower bound on that distance, for the precision of a click at the page's zoom.
        """
        frame = self.get_frame(frame_index)
        if not is_inside_box(np.array([xy]), (0, 0, *frame.size_wh)).all():
            raise InputError(f"The position ({xy[0]:.0f}, {xy[1]:.0f}) is outside the frame")
        if detection_id is not None and not frame.detection_ids.start <= detection_id < frame.detection_ids.stop:
            raise InputError(f"detection {detection_id} is not in frame {frame_index}")
        decision = Decision("add", detection_id, self._resolve_name(species), frame_index, *xy, *(wh or (None, None)))
        distances_px = np.hypot(*(FrameAnnotations(self.state, frame).project_additions() - xy).T).tolist()
        for (addition_id, addition), distance_px in zip(self.state.additions.items(), distances_px, strict=True):
            radius_px = _SAME_POSITION_PX
            if visible_addition_ids is not None and addition_id not in visible_addition_ids:
                box_side_px = max(*(wh or ()), addition.w or 0, addition.h or 0)
                radius_px = max(get_frame_animal_px(self.results, frame), tolerance_px, box_side_px / 2)
            if distance_px < radius_px:
                return CommandResult(None, "Not added: that animal already has a mark, perhaps from another tab.")
        return CommandResult(self._store_step([decision]))

    def remove_addition(self, addition_id: int) -> CommandResult:
        if addition_id not in self.state.additions:
            return CommandResult(None, "Another tab had already removed that mark.")
        return CommandResult(self._store_step([Decision("remove", addition_id)]))

    def mark_searched(self, frame_index: int, part: int | None, is_sampled: bool = False) -> CommandResult:
        """Records that a frame, or a part of it, is exhaustively annotated, and accepts its undecided detections."""
        parts = self._list_parts(frame_index, part)
        results = self.results
        decisions = [
            Decision("judge", detection_id, results.species_names[results.animal_species[animal]])
            for detection_id in find_counted_detections(results, frame_index, part).tolist()
            if self.state.verdicts[animal := results.animal_indices[detection_id]] == UNDECIDED
        ]
        decisions += [Decision("search", index, frame_index=frame_index, is_sampled=is_sampled) for index in parts]
        return CommandResult(self._store_step(decisions))

    def undo_step(self, step: PositiveInt | None = None) -> CommandResult:
        """Undoes `step`. The default is the newest step that was stored before this review was opened."""
        step = step or self.find_earlier_session_step()
        if step is None:
            return CommandResult(None, "This tab has no decision to undo.")
        self._database.undo_review_step(step)
        self._reload_state()
        return CommandResult(step)

    def find_earlier_session_step(self) -> int | None:
        return self._database.find_active_review_step(self._initial_step)

    def read_thumbnail(self, detection_id: int) -> bytes | None:
        """Returns the newest stored JPEG thumbnail of any observation of this detection's animal."""
        observation_ids = np.flatnonzero(self.results.animal_indices == self.get_animal_index(detection_id))
        return next(filter(None, map(self._database.read_thumbnail, observation_ids[::-1].tolist())), None)

    def get_frame(self, frame_index: int) -> StoredFrame:
        if frame_index not in self.results.frame_offsets:
            raise InputError(f"frame {frame_index} is not part of this count")
        return self.results.get_frame(frame_index)

    def get_animal_index(self, detection_id: int) -> int:
        if not 0 < detection_id < len(self.results.animal_indices) or self.results.animal_indices[detection_id] < 0:
            raise InputError(f"detection {detection_id} is not part of this count")
        return int(self.results.animal_indices[detection_id])

    def _list_parts(self, frame_index: int, part: int | None) -> Sequence[int]:
        parts = range(count_parts(self.get_frame(frame_index)))
        if part is not None and part not in parts:
            raise InputError(f"frame {frame_index} has no part {part}")
        return parts if part is None else [part]

    def _resolve_name(self, species: str) -> str:
        """Returns the existing species name that matches `species` in any case, or else the normalized name."""
        if not (normalized := normalize_name(species)):
            raise InputError("The species name is empty; type one first")
        matches = (name for name in self.state.species_names if name.casefold() == normalized.casefold())
        return species if species in self.state.species_names else next(matches, normalized)

    def _store_step(self, decisions: Sequence[Decision]) -> int | None:
        step = self._database.add_review_step(decisions)
        self._reload_state()
        return step

    def _reload_state(self) -> None:
        self._data_version = self._database.get_data_version()
        self.state = ReviewState(self.results, self._database.read_decisions())
        self._metrics = None
