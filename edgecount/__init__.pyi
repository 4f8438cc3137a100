from .api.adapt import AdaptResult as AdaptResult, adapt as adapt
from .api.bench import BenchResult as BenchResult, bench as bench
from .api.count import count as count
from .api.demo import DemoResult as DemoResult, demo as demo
from .api.doctor import doctor as doctor
from .api.estimate import estimate_population as estimate_population
from .api.replay import replay as replay
from .api.report import ReportResult as ReportResult, report_flight as report_flight
from .api.review import ReviewSession as ReviewSession, open_review as open_review
from .api.run import run as run
from .api.simulate import simulate_flight as simulate_flight
from .api.telemetry import TelemetryResult as TelemetryResult, read_telemetry as read_telemetry
from .detection import Detector as Detector, open_detector as open_detector
from .inference import ModelInfo as ModelInfo
from .media import read_image as read_image
from .onboard import CheckResult as CheckResult
from .results import Diagnostic as Diagnostic, Summary as Summary, Validation as Validation
from .review import LabelExport as LabelExport, ReviewMetrics as ReviewMetrics
from .simulation import SimulatedFlight as SimulatedFlight
from .structures import Detections as Detections
from .survey import PopulationEstimate as PopulationEstimate, PopulationResult as PopulationResult, Transect as Transect
from .utils import GpuError as GpuError, InputError as InputError, Progress as Progress

__version__: str
