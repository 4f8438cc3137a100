from .boundaries import (
    geojson_to_ground as geojson_to_ground,
    ground_to_lon_lat_shapes as ground_to_lon_lat_shapes,
    read_boundaries as read_boundaries,
)
from .camera import (
    Camera as Camera,
    CameraConfig as CameraConfig,
    Points as Points,
    euler_to_rotation as euler_to_rotation,
    read_calibration as read_calibration,
)
from .elevation import ElevationModel as ElevationModel
from .georeference import (
    MIN_FLIGHT_HEIGHT_M as MIN_FLIGHT_HEIGHT_M,
    TILT_ERROR_RAD as TILT_ERROR_RAD,
    Georeference as Georeference,
    TelemetryGeoreference as TelemetryGeoreference,
    georeference_from_telemetry as georeference_from_telemetry,
)
from .projection import GroundPoints as GroundPoints, LocalProjection as LocalProjection, complex_to_xy as complex_to_xy
