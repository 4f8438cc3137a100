"""The camera model, direct georeferencing and the elevation model, against independent calculations."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
from pyproj import Transformer
from scipy.spatial.transform import Rotation

from edgecount.geometry import (
    Camera,
    CameraConfig,
    ElevationModel,
    Georeference,
    LocalProjection,
    georeference_from_telemetry,
    read_calibration,
)
from edgecount.media import apply_exif_orientation
from edgecount.structures import Frame, Pose
from edgecount.telemetry import Trajectory
from edgecount.utils import InputError

ECEF_FROM_GEODETIC = Transformer.from_crs("EPSG:4979", "EPSG:4978")
INTRINSIC_MATRIX = np.array([[3000.0, 0, 2010], [0, 2990, 1480], [0, 0, 1]])
DISTORTION = np.array([-0.2, 0.08, 0.001, -0.002, 0])


def build_frame(pose, size_wh=(4000, 3000)):
    return Frame(Path("a.jpg"), None, size_wh, pose=pose)


@pytest.fixture
def calibration(tmp_path):
    storage = cv2.FileStorage(str(tmp_path / "lens.yml"), cv2.FILE_STORAGE_WRITE)
    storage.write("camera_matrix", INTRINSIC_MATRIX)
    storage.write("distortion_coefficients", DISTORTION)
    storage.write("image_width", 4000)
    storage.write("image_height", 3000)
    storage.release()
    return read_calibration(tmp_path / "lens.yml")


@pytest.mark.parametrize("lat, lon", [(53.3, 5.9), (-63.4, -57), (-16.8, 179.9998), (71, -179.9999), (-89.9, 20)])
@pytest.mark.parametrize("origin_offset_deg", [0, 0.02])
def test_georeference_agrees_with_ecef_calculation_to_5_cm(calibration, lat, lon, origin_offset_deg):
    """OpenCV projects points on the ellipsoid into the image, and georeferencing must recover them."""
    rng = np.random.default_rng(0)
    attitude_deg = rng.uniform(-1, 1, 3) * (12, 12, 180)
    mount_deg = (3.0, -80.0, 25.0)
    point_lat = lat + rng.uniform(-6e-4, 6e-4, 400)
    point_lon = lon + rng.uniform(-6e-4, 6e-4, 400) / np.cos(np.radians(lat))
    expected_xyz = np.column_stack(ECEF_FROM_GEODETIC.transform(point_lat, point_lon, np.zeros(400)))
    ecef_from_ned = Rotation.from_euler("ZY", [lon, -lat - 90], degrees=True)
    ned_from_body = Rotation.from_euler("ZYX", attitude_deg[::-1], degrees=True)
    body_from_mount = Rotation.from_euler("ZYX", mount_deg[::-1], degrees=True)
    mount_from_ecef = (ecef_from_ned * ned_from_body * body_from_mount).inv()
    forward, right, down = mount_from_ecef.apply(expected_xyz - ECEF_FROM_GEODETIC.transform(lat, lon, 120)).T
    rays = np.column_stack([right, down, forward])
    image_xy = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), INTRINSIC_MATRIX, DISTORTION)[0][:, 0] + 0.5
    is_visible = ((image_xy > 0) & (image_xy < (4000, 3000))).all(axis=1)

    frame = build_frame(Pose(lat, lon, 120, *attitude_deg))
    camera_config = CameraConfig(calibration=calibration, mount_deg=mount_deg)
    projection = LocalProjection(lat + origin_offset_deg, lon + 5 * origin_offset_deg)
    georeference = georeference_from_telemetry(frame, camera_config, projection).georeference
    georeference = Georeference.from_json(georeference.to_json())
    undistorted_xy = georeference.camera.undistort_points(image_xy[is_visible])
    ground_points = georeference.image_to_ground(undistorted_xy)
    lat_lon = georeference.projection.ground_to_lat_lon(ground_points)
    actual_xyz = np.column_stack(ECEF_FROM_GEODETIC.transform(*lat_lon.T, np.zeros(len(lat_lon))))
    assert is_visible.sum() > 100
    assert (np.abs(lat_lon[:, 1]) <= 180).all()
    assert np.linalg.norm(actual_xyz - expected_xyz[is_visible], axis=1).max() < 0.05
    assert np.allclose(georeference.ground_to_image(ground_points), undistorted_xy)
    assert georeference.camera.contains_points(undistorted_xy).all()


@pytest.mark.parametrize(
    "pose", [Pose(0, 0, 100, 0, 0, 90), Pose(0, 0, 100, 20, 9, -5, gimbal_deg=(0, -90, 90))], ids=["fixed", "gimbal"]
)
def test_top_of_image_points_forward_by_default(pose):
    georeference = georeference_from_telemetry(build_frame(pose), CameraConfig(hfov_deg=90)).georeference
    assert georeference.image_to_ground(np.array([[2000.0, 0], [4000, 1500]])) == pytest.approx([75, -100j])
    assert georeference.gsd_m == pytest.approx(0.05)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_undistorted_points_are_in_sensor_orientation(orientation):
    sensor_image = np.zeros((30, 40, 3), np.uint8)
    sensor_image[5, 31] = 255
    image_xy = np.argwhere(apply_exif_orientation(sensor_image, orientation)[..., 0])[:, ::-1] + 0.5
    camera = Camera((40, 30), (1, 1), (0, 0), (), orientation)
    assert camera.undistort_points(image_xy).tolist() == [[31.5, 5.5]]
    assert camera.distort_points(np.array([[31.5, 5.5]])).tolist() == image_xy.tolist()


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("distortion", [(-0.15, 0.04, 0.001, -0.002), (0.3, 0.1, 0, 0)], ids=["barrel", "pincushion"])
def test_undistortion_converges_in_the_corners_of_a_wide_lens(distortion, orientation):
    camera = Camera((4000, 3000), (2000, 2000), (2010, 1480), distortion)
    image_xy = np.mgrid[0:1:5j, 0:1:5j].reshape(2, -1).T * ((3000, 4000) if orientation == 6 else (4000, 3000))
    camera = replace(camera, orientation=orientation)
    assert camera.distort_points(camera.undistort_points(image_xy)) == pytest.approx(image_xy, abs=1e-3)
    assert camera.distort_points(camera.undistort_points(np.empty((0, 2)))).shape == (0, 2)


def test_calibration_without_an_inverse_in_the_corners_contains_the_image_centre():
    camera = Camera((4000, 3000), (2000, 2000), (2000, 1500), (-0.28, 0.09, 0, 0, -0.012))
    assert np.isfinite(camera.outline_xy).all()
    assert camera.contains_points(np.array([[2000.0, 1500]])).all()


def test_rays_near_the_horizon_are_nan_and_oblique_rays_have_larger_errors():
    camera_config = CameraConfig(hfov_deg=90, mount_deg=(0, -20, 0))
    georeference = georeference_from_telemetry(build_frame(Pose(0, 0, 100, 0, 0, 0)), camera_config).georeference
    xy = np.array([[2000.0, 100], [2000, 1100], [2000, 1500], [2000, 2900]])
    errors_m = georeference.estimate_errors_m(xy)
    assert np.isfinite(georeference.image_to_ground(xy)).tolist() == [False, False, True, True]
    assert errors_m[2] > 3 * errors_m[3] > 9
    assert np.isfinite(georeference.footprint).all()
    assert len(georeference.footprint) > 3


def test_calibration_is_rescaled_only_at_its_aspect_ratio(calibration):
    camera_config = CameraConfig(calibration=calibration)
    assert camera_config.build_camera(build_frame(None, (2000, 1500))).focal_length_xy == (1500, 1495)
    with pytest.raises(InputError, match="is 3840×2160, but the calibration"):
        camera_config.build_camera(build_frame(None, (3840, 2160)))


def test_yaml_without_calibration_is_rejected(tmp_path):
    (tmp_path / "other.yml").write_text("%YAML:1.0\n---\na: 1\n")
    with pytest.raises(InputError, match="not an OpenCV calibration"):
        read_calibration(tmp_path / "other.yml")


def test_elevation_model_gives_height_above_ground(tmp_path):
    elevations_m = np.tile(np.arange(100, 200, dtype=np.float32), (1, 100, 1))  # rises 1 m per 0.001° east
    transform = rasterio.Affine(1e-3, 0, 10, 0, -1e-3, 1)
    with rasterio.open(tmp_path / "dem.tif", "w", "GTiff", 100, 100, 1, "EPSG:4326", transform, "float32") as raster:
        raster.write(elevations_m)
    model = ElevationModel(tmp_path / "dem.tif")
    trajectory = Trajectory(np.array([[0, 0.95, 10.0105, 0, 500]]), "a clock")
    pose = Pose(0.95, 10.0405, 80, relative_alt_m=80, altitude_m=200)
    assert model.correct_pose_height(pose, trajectory, 9).height_m == pytest.approx(50)
    assert model.correct_pose_height(pose, None, 9).height_m == pytest.approx(60)
    assert model.correct_pose_height(Pose(5, 5, 80, altitude_m=200), None, 9).height_source == "home"
