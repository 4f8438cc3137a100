from .census import Census as Census, FrameRegistration as FrameRegistration
from .result import CensusDiagnostics as CensusDiagnostics, CensusResult as CensusResult
