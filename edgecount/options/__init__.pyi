from .adaptation import (
    AdaptCommandOptions as AdaptCommandOptions,
    AdaptOptions as AdaptOptions,
    DistilOptions as DistilOptions,
)
from .counting import (
    BenchOptions as BenchOptions,
    CensusOptions as CensusOptions,
    CountOptions as CountOptions,
    DemoOptions as DemoOptions,
    DetectionOptions as DetectionOptions,
    EvaluateOptions as EvaluateOptions,
    ExportOptions as ExportOptions,
    InferenceOptions as InferenceOptions,
    ModelOrFunction as ModelOrFunction,
    ReplayOptions as ReplayOptions,
    TrainOptions as TrainOptions,
)
from .declaration import (
    REQUIRED as REQUIRED,
    Options as Options,
    OptionSpec as OptionSpec,
    accept_options as accept_options,
    parse_options as parse_options,
)
from .flights import (
    EstimateOptions as EstimateOptions,
    PerStratum as PerStratum,
    ReportOptions as ReportOptions,
    ReviewOptions as ReviewOptions,
    SimulateOptions as SimulateOptions,
    TelemetryOptions as TelemetryOptions,
)
from .importing import ImportOptions as ImportOptions
from .onboard import (
    DoctorOptions as DoctorOptions,
    RunOptions as RunOptions,
    is_telemetry_log as is_telemetry_log,
    redact_secrets as redact_secrets,
)
