from .application import main as main, start as start
from .formatting import (
    format_evaluation as format_evaluation,
    format_population as format_population,
    format_summary as format_summary,
    format_validation_metrics as format_validation_metrics,
)
