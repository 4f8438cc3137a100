from .population import (
    PopulationEstimate as PopulationEstimate,
    PopulationResult as PopulationResult,
    Transect as Transect,
    estimate_from_sample as estimate_from_sample,
)
from .transect_table import read_transect_table as read_transect_table
from .transects import ReviewedFlight as ReviewedFlight, sample_flights as sample_flights
