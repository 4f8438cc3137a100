from .aggregates import AnimalTable as AnimalTable, RunAggregates as RunAggregates
from .coverage import build_polygon as build_polygon, extract_rings as extract_rings, merge_outlines as merge_outlines
from .flight import FlightResults as FlightResults
from .frames import (
    FrameObservations as FrameObservations,
    StoredFrame as StoredFrame,
    iter_observations as iter_observations,
    iter_stored_frames as iter_stored_frames,
    open_results as open_results,
)
from .summary import (
    Diagnostic as Diagnostic,
    Summary as Summary,
    build_summary as build_summary,
    format_event as format_event,
    format_validation as format_validation,
)
from .validation import (
    Validation as Validation,
    ValidationTally as ValidationTally,
    assess_validation as assess_validation,
)
