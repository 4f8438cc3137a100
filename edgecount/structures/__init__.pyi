from .detections import Detections as Detections, box_iou as box_iou
from .frame import (
    GPS_ERROR_M as GPS_ERROR_M,
    Frame as Frame,
    HeightSource as HeightSource,
    LensCalibration as LensCalibration,
    Pose as Pose,
)
from .image import (
    MAX_IMAGE_PIXELS as MAX_IMAGE_PIXELS,
    RgbImage as RgbImage,
    crop_image as crop_image,
    resize_image as resize_image,
)
