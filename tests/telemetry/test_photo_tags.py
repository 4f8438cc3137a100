"""Each vendor's XMP, lens calibrations and vertical datums."""

from math import radians

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from builders import write_image
from edgecount.geometry import Camera, CameraConfig, ElevationModel
from edgecount.media import read_photo
from edgecount.structures import Pose
from edgecount.telemetry import interpolate_geoid_height_m

# NGA's test values of the EGM96 geoid height.
GEOID_SAMPLES = [(38.628155, 269.779155, -31.628), (-14.621217, 305.021114, -2.969), (46.874319, 102.448729, -43.575)]
GPS_TAGS = {1: "N", 2: (38.628155, 0.0, 0.0), 3: "W", 4: (90.220845, 0.0, 0.0), GPS.GPSAltitude: 200.0}
DJI = "http://www.dji.com/drone-dji/1.0/"
PIX4D = "http://pix4d.com/camera/1.0"


def build_xmp(uri, properties, elements=""):
    attributes = "".join(f' v:{name}="{value}"' for name, value in properties.items())
    rdf = '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    return f'{rdf}<rdf:Description xmlns:v="{uri}"{attributes}>{elements}</rdf:Description></rdf:RDF>'.encode()


def name_angles(template, *angles):
    return {template.format(axis): angle for axis, angle in zip(("Roll", "Pitch", "Yaw"), angles, strict=True)}


def read_tagged_photo(directory, xmp, make="", model="", gps=GPS_TAGS):
    exif = Image.Exif()
    exif.update({Base.Make: make, Base.Model: model, IFD.GPSInfo: gps})
    Image.new("RGB", (16, 16)).save(directory / "a.jpg", exif=exif, xmp=xmp)
    return read_photo(directory / "a.jpg")


SKYDIO_STRUCTURES = (
    '<v:CameraOrientationFLU v:Roll="0" v:Pitch="80" v:Yaw="135"/><!-- <v:VehicleOrientationNED v:Yaw="9"/> -->'
    '<v:CameraOrientationNED><rdf:Description v:Roll="0" v:Pitch="-80" v:Yaw="40"/></v:CameraOrientationNED>'
    '<v:VehicleOrientationNED rdf:parseType="Resource"><v:Roll>1</v:Roll><v:Pitch>-3</v:Pitch>\n<v:Yaw> 38 </v:Yaw>'
    "</v:VehicleOrientationNED>"
)
DJI_ANGLES = name_angles("Flight{}Degree", 1, -3, 38) | name_angles("Gimbal{}Degree", "+0.0", -80, 40)
TEAL_ANGLES = name_angles("Platform{}", "10/10", "-30/10", 38) | name_angles("Camera{}", -1, "-770/10", 2)
NO_ATTITUDE = (None, None, None)


@pytest.mark.parametrize(
    ("make", "xmp", "attitude_deg", "gimbal_deg"),
    [
        ("DJI", build_xmp(DJI, {"SelfData": "a & \x01b", **DJI_ANGLES}), (1, -3, 38), (0, -80, 40)),
        ("Autel Robotics", build_xmp("http://autel.invalid/", DJI_ANGLES), (1, -3, 38), (0, -80, 40)),
        ("Autel Robotics", build_xmp(PIX4D, name_angles("{}", 0, 10, 40)), NO_ATTITUDE, (0, -80, 40)),
        ("", build_xmp("https://www.skydio.com/drone-skydio/1.0/", {}, SKYDIO_STRUCTURES), (1, -3, 38), (0, -80, 40)),
        (
            "Parrot",
            build_xmp("http://www.parrot.com/drone-parrot/1.0/", name_angles("Camera{}Degree", 0, -80, 40))
            + build_xmp(PIX4D, name_angles("{}", 0, 10, 40)),
            NO_ATTITUDE,
            (0, -80, 40),
        ),
        ("Teledyne FLIR", build_xmp("http://ns.adobe.com/exif/1.0/", TEAL_ANGLES), (1, -3, 38), (0, -80, 40)),
        (
            "",
            build_xmp("http://micasense.com/DLS/1.0/", name_angles("{}", *map(radians, (1, -3, 300)))),
            (1, -3, -60),
            None,
        ),
        ("senseFly", build_xmp("http://ns.sensefly.com/Camera/1.0/", name_angles("{}", -1, -3, 38)), (1, -3, 38), None),
        ("SONY", build_xmp(PIX4D, name_angles("{}", 1, -3, 38)), (1, -3, 38), None),
    ],
    ids=["DJI", "Autel", "early Autel", "Skydio", "Parrot", "Teal", "MicaSense", "senseFly", "Pix4D"],
)
def test_angles_are_read_by_namespace_and_structure(tmp_path, make, xmp, attitude_deg, gimbal_deg):
    photo = read_tagged_photo(tmp_path, xmp, make)
    pose = photo.frame.pose
    assert (pose.roll_deg, pose.pitch_deg, pose.yaw_deg) == pytest.approx(attitude_deg)
    assert (pose.gimbal_deg, photo.notes) == (pytest.approx(gimbal_deg), ())


def test_tags_of_an_unknown_vendor_are_named_and_not_used(tmp_path):
    photo = read_tagged_photo(tmp_path, build_xmp("http://acme.invalid/", {"Yaw": 1.5, "Pitch": 0.1, "Height": 300}))
    assert (photo.frame.pose.yaw_deg, photo.frame.pose.height_m) == (None, None)
    assert "v:Yaw, v:Pitch are not used" in photo.notes[0] and "v:Height are not used" in photo.notes[1]


def test_position_is_read_from_xmp_if_exif_lacks_it(tmp_path):
    xmp = build_xmp(DJI, {"GpsLatitude": -44.25, "GpsLongtitude": 170.5, "AbsoluteAltitude": "+450"})
    pose = read_tagged_photo(tmp_path, xmp, gps={}).frame.pose
    assert (pose.lat_deg, pose.lon_deg, pose.altitude_m) == (-44.25, 170.5, 450)


def test_geoid_matches_the_published_values():
    lats_deg, lons_deg, expected_m = np.transpose(GEOID_SAMPLES)
    assert interpolate_geoid_height_m(lats_deg, lons_deg) == pytest.approx(expected_m, abs=0.3)
    assert np.isfinite(interpolate_geoid_height_m([90, -90], [180, -180])).all()


@pytest.mark.parametrize(
    ("make", "model", "xmp", "is_ellipsoidal"),
    [
        ("DJI", "", build_xmp(DJI, {"RtkFlag": 34}), True),
        ("DJI", "", build_xmp(DJI, {"RtkFlag": 0, "AltitudeType": "PressureAlt"}), False),
        ("Parrot", "AnafiAi", b'<a drone-parrot:ModelId="091a"/>', True),
        ("Parrot", "Anafi", b'<a drone-parrot:ModelId="0914"/>', False),
        ("senseFly", "", build_xmp(PIX4D, {"VertCS": "ellipsoidal"}), True),
        ("Autel Robotics", "", build_xmp(PIX4D, {"VertCS": "ellipsoidal"}), False),
    ],
    ids=lambda value: str(value)[:8],
)
def test_ellipsoidal_altitude_is_converted_to_sea_level(tmp_path, make, model, xmp, is_ellipsoidal):
    altitude_m = read_tagged_photo(tmp_path, xmp, make, model).frame.pose.altitude_m
    assert altitude_m == pytest.approx(200 + 31.628 * is_ellipsoidal, abs=0.3)


def test_real_rtk_photo_puts_dutch_farmland_at_sea_level(real_data_directory):
    pose = read_photo(min((real_data_directory / "flights/thermal-sheep").rglob("*.JPG"))).frame.pose
    assert pose.altitude_m - pose.height_m == pytest.approx(0, abs=2)


@pytest.mark.parametrize(
    ("ground_m", "altitude_m", "crs", "expected_note"),
    [
        (100, 180, "EPSG:4326", ""),
        (68.4, 180, "EPSG:4979", ""),
        (68.4, 180, "EPSG:4326", "the DEM is taken as ellipsoidal"),
        (100, 148.4, "EPSG:4326", "the altitude is taken as ellipsoidal"),
    ],
)
def test_dem_height_is_independent_of_the_vertical_datums(tmp_path, ground_m, altitude_m, crs, expected_note):
    transform = rasterio.Affine(0.01, 0, -90.3, 0, -0.01, 38.7)
    with rasterio.open(tmp_path / "dem.tif", "w", "GTiff", 20, 20, 1, crs, transform, "float32") as raster:
        raster.write(np.full((1, 20, 20), ground_m, np.float32))
    model = ElevationModel(tmp_path / "dem.tif")
    pose = Pose(38.628155, -90.220845, 77, relative_alt_m=77, altitude_m=altitude_m)
    offset_m = model.estimate_datum_offset_m(pose, None, notes := [])
    assert model.correct_pose_height(pose, None, None, offset_m).height_m == pytest.approx(80, abs=0.4)
    assert len(notes) == bool(expected_note) and expected_note in "".join(notes)


DISTORTION = [-0.27, 0.115, 1e-4, -2e-4, -0.035]
DEWARP_TAGS = {"DewarpData": f"2020-01-01;3680,3670,10,28,{str(DISTORTION)[1:-1]}", "CalibratedOpticalCenterX": 2736}


def read_calibrated_photo(directory, tags, equivalent_mm=24, **options):
    camera = {Base.FocalLengthIn35mmFilm: equivalent_mm}
    xmp = build_xmp(DJI, DEWARP_TAGS | tags)
    return read_photo(write_image(directory / "a.jpg", size_wh=(342, 228), camera=camera, xmp=xmp, **options))


@pytest.mark.parametrize("orientation", [1, 3])
def test_dewarp_data_gives_the_rays_of_a_resized_photo(tmp_path, orientation):
    frame = read_calibrated_photo(tmp_path, {"DewarpFlag": 0}, orientation=orientation).frame
    camera = CameraConfig().build_camera(frame)
    rays = np.array([[0.8, 0.5, 1], [-0.3, 0.1, 1]])
    matrix = np.array([[3680.0, 0, 2746], [0, 3670, 1852], [0, 0, 1]])
    xy = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), matrix, np.array(DISTORTION))[0][:, 0] / 16
    xy = (342, 228) - xy if orientation == 3 else xy
    assert camera.backproject_points(camera.undistort_points(xy)) == pytest.approx(rays, abs=1e-4)


def test_dewarp_data_is_not_applied_to_an_undistorted_or_zoomed_photo(tmp_path):
    lens = read_calibrated_photo(tmp_path, {"DewarpFlag": 1, "CalibratedFocalLength": 3648}).frame.lens
    assert (lens.focal_length_xy, lens.distortion) == ((228, 228), ())
    for photo in (read_calibrated_photo(tmp_path, {}, 48), read_calibrated_photo(tmp_path, {"DewarpData": "1,2"})):
        assert photo.frame.lens is None and "DewarpData is not used" in photo.notes[0]


def test_outline_is_monotonic_where_the_distortion_has_no_inverse():
    outline = Camera((400, 300), (260, 260), (200, 150), (-0.3, 0.11, 0, 0, -0.04)).outline_xy
    radii = np.linalg.norm(outline[:5] - (200, 150), axis=1)  # from a corner to the middle of the top edge
    assert (np.diff(radii) < 1).all()
