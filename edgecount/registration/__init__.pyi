from .features import (
    Features as Features,
    NamedArrays as NamedArrays,
    extract_features as extract_features,
    register_features as register_features,
)
from .homography import ImageTransform as ImageTransform, interpolate_offsets as interpolate_offsets
from .keyframes import Anchors as Anchors, CovisibleKeyframe as CovisibleKeyframe, Keyframe as Keyframe
from .point_patterns import register_point_patterns as register_point_patterns
from .pose_estimator import PoseEstimator as PoseEstimator
from .pose_graph import PoseGraphEdge as PoseGraphEdge
from .registrar import ImageRegistrar as ImageRegistrar, KeyframeRegistration as KeyframeRegistration
from .resolution import Resolution as Resolution, compare_resolutions as compare_resolutions
from .scale_estimation import ScaleEstimator as ScaleEstimator
