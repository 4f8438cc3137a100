import numpy as np
import pytest
import rasterio
from PIL import Image
from pyproj import Geod, Transformer
from scipy.spatial import cKDTree

import edgecount
from builders import read_csv_rows, write_image
from edgecount.media import open_orthomosaic, orthomosaic, read_image, read_image_size, read_photo, read_window
from edgecount.sources import get_orthomosaic_gsd_m, load_stored_frame
from edgecount.storage import FlightDatabase

UTM = "EPSG:32721", rasterio.Affine(0.05, 0, 500_000, 0, -0.05, 2_970_000)


@pytest.fixture(autouse=True)
def use_small_windows(monkeypatch):
    monkeypatch.setattr(orthomosaic, "_MAX_SINGLE_WINDOW_PIXELS", 0)
    monkeypatch.setattr("edgecount.sources.image_source._WINDOW_SIDE_PX", 256)


def write_geotiff(path, bands, crs=UTM[0], transform=UTM[1], **options):
    height, width, count = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, crs, transform, bands.dtype, **options) as raster:
        raster.write(bands.transpose(2, 0, 1))
    return path


def count_orthomosaic(path):
    summary = edgecount.count(path, model="penguin", out=path.with_suffix(""))
    rows = read_csv_rows(path.with_suffix("") / "detections.csv")
    return summary, np.array([[float(row[key]) for key in ("x", "y", "lat", "lon")] for row in rows])


def detect_full_image(pixels):
    with edgecount.open_detector("penguin") as detector:
        return detector.detect(pixels).xy


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        UTM,
        # Rotated, and with a large grid convergence.
        ("EPSG:3031", rasterio.Affine(0.04, 0.03, -2_400_000, 0.03, -0.04, 1_600_000)),
        ("EPSG:4326", rasterio.Affine(1e-6, 0, -57, 0, -4.5e-7, -63.4)),
    ],
)
def test_windows_match_full_image_and_are_georeferenced(tmp_path, colony, crs, transform):
    summary, xy_lat_lon = count_orthomosaic(write_geotiff(tmp_path / "a.tif", colony[0], crs, transform, tiled=True))
    expected = detect_full_image(colony[0])
    assert summary.frames["used"] == 12 and len(xy_lat_lon) == len(expected)
    assert cKDTree(xy_lat_lon[:, :2]).query(expected)[0].max() < 0.01
    map_xy = np.reshape(transform, (3, 3))[:2] @ np.c_[xy_lat_lon[:, :2], np.ones(len(xy_lat_lon))].T
    lon, lat = Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(*map_xy)
    assert Geod(ellps="WGS84").inv(lon, lat, xy_lat_lon[:, 3], xy_lat_lon[:, 2])[2].max() < 0.005
    with FlightDatabase.open(tmp_path / "a/flight.db") as database:
        row = list(database.iter_frame_rows())[5]
    assert np.array_equal(
        load_stored_frame(tmp_path / "a", row), colony[0][row.top_px :, row.left_px :][: row.height_px, : row.width_px]
    )


@pytest.mark.parametrize("nodata_encoding", ["alpha", "white", "black", "16-bit"])
def test_nodata_windows_are_skipped(tmp_path, colony, nodata_encoding):
    pixels = colony[0].copy()
    is_nodata = np.broadcast_to(np.arange(1000) >= 600, (700, 1000))
    if nodata_encoding == "black":  # small regions of the nodata value are animals
        pixels[pixels.max(axis=2) < 40] = 0
    expected = detect_full_image(pixels * ~is_nodata[..., None])
    if nodata_encoding == "alpha":
        path = write_geotiff(
            tmp_path / "a.tif", np.dstack([pixels, np.uint8(255) * ~is_nodata]), photometric="RGB", alpha="YES"
        )
    else:
        pixels[is_nodata] = nodata = 255 * (nodata_encoding == "white")
        path = write_geotiff(
            tmp_path / "a.tif", pixels * np.uint16(257) if nodata_encoding == "16-bit" else pixels, nodata=nodata
        )
    summary, xy_lat_lon = count_orthomosaic(path)
    assert (summary.frames["used"], summary.frames["skipped"]) == (9, 3)
    assert len(xy_lat_lon) == (expected[:, 0] < 600).sum() > 100


def test_truncated_file_fails_per_window_and_float_samples_are_rejected(tmp_path, colony):
    path = write_geotiff(tmp_path / "a.tif", colony[0], tiled=True)
    path.write_bytes(path.read_bytes()[:-300_000])
    assert 0 < count_orthomosaic(path)[0].frames["failed"] < 12
    with pytest.raises(edgecount.InputError, match="float32; save it with 8 bits"):
        count_orthomosaic(write_geotiff(tmp_path / "b.tif", colony[0].astype(np.float32)))


@pytest.mark.parametrize(
    ("dtype", "gain", "offset"), [("uint16", 25, 7000), ("uint16", 100, 27315), ("int16", 10, -150), ("float32", 1, 0)]
)
def test_thermal_image_and_its_windows_are_scaled_alike(tmp_path, dtype, gain, offset):
    temperatures = np.random.default_rng(0).normal(10, 0.2, (200, 300, 1))
    temperatures[20:24, 20:24] = 30  # one animal, in 0.03% of the pixels
    temperatures[150, 150] = 250  # a defective pixel
    path = write_geotiff(tmp_path / "a.tif", (gain * temperatures + offset).astype(dtype))
    pixels = read_image(path)
    assert pixels[20:24, 20:24].min() == 255 and np.median(pixels) == pytest.approx(9, abs=3)
    assert np.array_equal(read_window(path, (100, 50, 140, 90)), pixels[50:90, 100:140])


@pytest.mark.parametrize(
    "transform",
    [
        lambda noise: (8000 + 5 * noise).astype(np.uint16),
        lambda noise: (8000 + 0.3 * noise).round().astype(np.uint16),
        lambda noise: (12 + 0.1 * (0.3 * noise).round()).astype(np.float32),
        lambda noise: (12 + 0.05 * noise[:34, :34].repeat(3, 0).repeat(3, 1)).astype(np.float32),
        lambda noise: (8000 + noise + 5 * noise[:, :1]).astype(np.uint16),
    ],
    ids=["white", "quantized", "quantized floats", "upsampled", "striped"],
)
def test_thermal_noise_is_not_stretched_to_full_contrast(tmp_path, transform):
    samples = transform(np.random.default_rng(0).normal(size=(100, 100, 1)))
    assert read_image(write_geotiff(tmp_path / "a.tif", samples)).max() < 100


def test_multiband_geotiff_is_read_for_training_as_for_counting(tmp_path, colony):
    pixels = colony[0][200:296, 300:460]
    samples = np.dstack([pixels, pixels[..., :2]]).astype(np.uint16) * 8
    samples[:, :20] = 65535
    path = write_geotiff(tmp_path / "a.tif", samples, nodata=65535, photometric="RGB")
    assert read_image_size(path) == read_photo(path).frame.size_wh == (160, 96)
    assert np.array_equal(read_image(path)[:, 20:], pixels[:, 20:]) and not read_image(path)[:, :20].any()
    assert np.array_equal(read_window(path, (30, 0, 50, 20)), pixels[:20, 30:50])


WORLD_FILE = "0.05\n0\n0\n-0.05\n500000.025\n2969999.975\n"
UTM_WKT = rasterio.CRS.from_string(UTM[0]).to_wkt()


@pytest.mark.parametrize(
    ("name", "sidecars"),
    [
        ("a.jpg", {"a.jgw": WORLD_FILE, "a.prj": rasterio.CRS.from_string(UTM[0]).to_wkt(version="WKT1_ESRI")}),
        ("a.TIF", {"a.TFW": WORLD_FILE.replace("\n", "\r\n"), "a.PRJ": UTM_WKT}),
        ("a.png", {"a.pngw": WORLD_FILE, "a.png.aux.xml": f"<PAMDataset><SRS>{UTM_WKT}</SRS></PAMDataset>"}),
        (
            "a.png",
            {
                "a.png.aux.xml": f"<PAMDataset><SRS>{UTM_WKT}</SRS>"
                "<GeoTransform>500000, 0.05, 0, 2970000, 0, -0.05</GeoTransform></PAMDataset>"
            },
        ),
    ],
)
def test_sidecar_georeference_equals_that_of_a_geotiff(tmp_path, name, sidecars):
    Image.new("RGB", (100, 80), (90, 110, 80)).save(path := tmp_path / name)
    for sidecar_name, text in sidecars.items():
        (tmp_path / sidecar_name).write_bytes(text.encode())
    header = open_orthomosaic(path)
    assert header.crs.to_epsg() == 32721 and header.transform.almost_equals(UTM[1])
    assert get_orthomosaic_gsd_m(read_photo(path).frame) == pytest.approx(0.05, rel=1e-3)
    assert np.array_equal(read_window(path, (0, 0, 100, 80)), read_image(path))


def test_world_file_without_crs_is_reported_unless_it_is_in_degrees(tmp_path):
    path = write_image(tmp_path / "a.png")
    (tmp_path / "a.pgw").write_text(WORLD_FILE)
    assert open_orthomosaic(path, notes := []) is None and "a.pgw" in notes[0] and "a.prj" in notes[0]
    (tmp_path / "a.pgw").write_text("1e-6\n0\n0\n-1e-6\n10\n0\n")
    assert open_orthomosaic(path).gsd_m == pytest.approx(0.111, rel=0.01)
