from .estimate_files import ESTIMATE_FILES as ESTIMATE_FILES, write_estimate_files as write_estimate_files
from .plots import plot_trajectory as plot_trajectory
from .review_files import write_review_files as write_review_files
from .run_outputs import write_run_outputs as write_run_outputs
