"""Flight apps' tables, subtitles and geotag files."""

from datetime import datetime, timezone

import numpy as np
import pytest

from edgecount.telemetry import interpolate_geoid_height_m, read_log, write_trajectory_csv
from edgecount.utils import InputError

START_S = datetime(2026, 3, 4, 14, 20, tzinfo=timezone.utc).timestamp()  # second 310,818 of GPS week 2408
GEOID_M = float(interpolate_geoid_height_m(-44.25, 70.5))


@pytest.fixture
def read_content(tmp_path):
    def read_content(name, *lines):
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return read_log(tmp_path / name)

    return read_content


AIRDATA_HEADER = (
    "time(millisecond),datetime(utc),latitude,longitude,height_above_takeoff(feet),"
    "height_above_ground_at_drone_location(feet),altitude(feet), compass_heading(degrees),gimbal_heading(degrees),"
    "gimbal_pitch(degrees),message"
)
LITCHI_HEADER = "latitude,longitude,altitude(m),datetime(utc),datetime(local),yaw(deg),gimbalPitchRaw,gimbalYawRaw"
DJI_COLUMNS = "OSD.latitude,OSD.longitude,OSD.height [m],OSD.yaw [360],GIMBAL.pitch,GIMBAL.yaw"
DJI_VALUES = "-44.25,70.5,30.48,85,-80,87"
DJI_LOCAL_HEADER = f"CUSTOM.date [local],CUSTOM.updateTime [local],{DJI_COLUMNS}"


@pytest.mark.parametrize(
    ("name", "lines", "is_zone_known"),
    [
        ("a.csv", [AIRDATA_HEADER, "0,2026-03-04 14:20:00,-44.25,70.5,100,Subscription only,900,85,87,-80,a, b"], True),
        ("a.csv", [LITCHI_HEADER, "-44.25,70.5,30.48,2026-03-04 14:20:00.000,2026-03-04 19:20:00,85,-800,870"], True),
        ("a.csv", [LITCHI_HEADER, "-44.25,70.5,30.48,2026-03-04 14:20:00.000,2026-03-04 19:20:00,85,-800,20"], True),
        ("a.csv", [f"CUSTOM.updateTime,{DJI_COLUMNS}", f"2026/03/04 14:20:00.000,{DJI_VALUES}"], True),
        (
            "a.csv",
            [
                f"CUSTOM.dateTime,{DJI_COLUMNS}",
                f"1970-01-01T00:00:00Z,{DJI_VALUES}",
                f"2026-03-04T14:20:00Z,{DJI_VALUES}",
            ],
            True,
        ),
        ("a.csv", ["sep=,", DJI_LOCAL_HEADER, f"3/4/2026,2:20:00.00\u202fPM,{DJI_VALUES}"], False),
        ("DJIFlightRecord_2026-03-04.csv", [DJI_LOCAL_HEADER, f"4/03/2026,2:20:00.00 p.m.,{DJI_VALUES}"], False),
        ("a.csv", [DJI_LOCAL_HEADER.replace(",", ";"), "04.03.2026;14:20:00,00;-44,25;70,5;30,48;85;-80;87"], False),
        (
            "a.csv",
            [
                "GPS week,GPS SoW,Lat (deg),Lon (deg),Relative alt (ft),Yaw (rad),gimbal_pitch,gimbal_yaw",
                "2408,310818,-44.25,70.5,100,1.48352986,-80,87",
            ],
            True,
        ),
    ],
    ids=["Airdata", "Litchi", "Litchi relative", "DJI UTC", "DJI ISO", "DJI US", "DJI name", "DJI German", "units"],
)
def test_every_table_gives_the_same_pose(read_content, tmp_path, name, lines, is_zone_known):
    trajectory = read_content(name, *lines)
    write_trajectory_csv(trajectory, tmp_path / "out.csv")
    for result in (trajectory, read_log(tmp_path / "out.csv")):
        pose = result.interpolate_pose(START_S)
        assert (pose.lat_deg, pose.lon_deg, pose.height_m, pose.yaw_deg) == pytest.approx((-44.25, 70.5, 30.48, 85))
        assert pose.gimbal_deg == pytest.approx((0, -80, 87))
        assert (len(result.fixes), pose.altitude_m, result.is_zone_known) == (1, None, is_zone_known)


def test_whole_seconds_are_refined_by_the_elapsed_time_of_each_flight(read_content):
    times_s = np.r_[0.7 + 0.1 * np.arange(25), 600.2 + 0.1 * np.arange(25)].round(1)
    rows = [
        f"{index % 25 * 100},2026-03-04 14:{20 + int(time_s // 60)}:{int(time_s % 60):02d},1,2,100,90,900,85,0,0"
        for index, time_s in enumerate(times_s)
    ]
    trajectory = read_content("a.csv", AIRDATA_HEADER, *rows)
    assert trajectory.fixes[:, 0] - START_S == pytest.approx(times_s, abs=1e-3)
    pose = trajectory.interpolate_pose(START_S + 1)
    assert (pose.height_source, pose.height_m, pose.gimbal_deg) == ("terrain", pytest.approx(27.432), None)


@pytest.mark.parametrize(
    ("header", "name"),
    [
        *(
            (f"time_utc,lat,lon,{name}", name)
            for name in ("altitude", "Altitude (m)", "height [m]", "baro_alt", "cam_yaw")
        ),
        ("CUSTOM.updateTime,OSD.latitude,OSD.longitude,OSD.height [yd]", "OSD.height [yd]"),
    ],
)
def test_column_of_unknown_unit_or_datum_is_named_and_not_used(read_content, header, name):
    trajectory = read_content("a.csv", header, "2026-03-04 14:20:00,1,2,50")
    pose = trajectory.interpolate_pose(START_S)
    assert (pose.height_m, pose.altitude_m, pose.yaw_deg) == (None, None, None)
    assert [name in note and "not used" in note for note in trajectory.notes] == [True]


POS_HEADER = "%  GPST  latitude(deg) longitude(deg)  height(m)   Q  ns"


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("a.csv", [DJI_LOCAL_HEADER, f"03/04/2026,14:20:00,{DJI_VALUES}"], "03/04/2026 may have the day or the month"),
        ("a.csv", ["latitude,longitude,altitude(m),heading(deg)", "1,2,3,4"], "no time_utc, time_s or image column"),
        ("DJIFlightRecord_1.txt", ["\0\1"], "is encrypted; convert it to CSV"),
        ("a.pos", ["% GPST x-ecef(m) y-ecef(m)"], r"x-ecef\(m\) is not supported"),
        ("a.pos", [POS_HEADER, "2408 310818 1"], "line 2: expected"),
        ("a.MRK", ["1 2 3"], "line 1: expected"),
        ("a.txt", ["a.jpg 500000 5100000 50"], "lat = 500000"),
        ("a.csv", ["image,lat,lon", "a.jpg,1,2", "a.jpg,1,3"], "several rows for 'a.jpg'"),
        ("geo.txt", ["EPSG:1", "a.jpg 1 2"], "EPSG:1 is not a known"),
    ],
)
def test_ambiguous_or_invalid_file_is_an_error(read_content, name, lines, message):
    with pytest.raises(InputError, match=message):
        read_content(name, *lines)


def build_srt(*texts):
    return [f"{index + 1}\n00:00:0{index},000 --> 00:00:0{index + 1},000\n{text}\n" for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.srt", build_srt("HOME(-68.2,47.4)\nGPS(-68.2512,47.5012,17) Hb:30.48 Hs:0.0")),
        ("a.srt", build_srt("GPS(47.5012,-68.2512,69.8) BAROMETER(30.48)")),
        ("a.srt", build_srt("GPS (-68.2512, 47.5012, 17), D 9ft, H.S 2ft/s, H 100.0ft")),
        ("a.srt", build_srt("GPS (-68.2512, 47.5012, 17), D 9 ft, H 100.0 ft")),
        ("a.srt", build_srt("RTK (-68.2512, 47.5012, 28), HOME (-68.2, 47.4, 103.55m), D=5.2m H=30.48m")),
        ("a.ASS", [r"Dialogue: 0,0:00:00.00,0:00:01.00,,,0,0,0,,GPS(W: -68.-2512, N: 47.5012, -37) ReH:30.48 \NEV:0"]),
        ("a.ass", [r"Dialogue: 0,0:00:00.00,0:00:01.00,,,0,0,0,,GPS(N: 47.5012, W: 68.2512, 245m)\NReH:100ft"]),
        ("a.srt", build_srt(*(f"[latitude: 47.5012] [longtitude: -68.2512] [altitude: {m}]" for m in (30.48, 0.1)))),
    ],
)
def test_every_subtitle_dialect_gives_the_same_position_and_height(read_content, name, lines):
    pose = read_content(name, *lines).interpolate_pose(0)
    assert (pose.lat_deg, pose.lon_deg, pose.height_m) == pytest.approx((47.5012, -68.2512, 30.48))


@pytest.mark.parametrize(
    ("field", "value_m", "altitude_m"), [("altitude", 117, None), ("altitude", 900, 900), ("gnd_alt", 9, None)]
)
def test_subtitle_height_of_unknown_datum_is_named(read_content, field, value_m, altitude_m):
    trajectory = read_content("a.srt", *build_srt(f"[latitude: 1.5] [longitude: 2.5] [{field}: {value_m}]"))
    pose = trajectory.interpolate_pose(0)
    assert (pose.height_m, pose.altitude_m) == (None, altitude_m) and field in trajectory.notes[0].partition(": ")[2]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "a.MRK",
            [
                "1\t310818.000000\t[2408]\t -2,N\t 11,E\t 189,V\t-44.25,Lat\t70.5,Lon\t500.0,Ellh\t0, 0, 0\t50,Q",
                "2\t31",
            ],
        ),
        ("a.pos", [POS_HEADER, "2026/03/04 14:20:18.000 -44.25 70.5 500.0 1 9"]),
        ("a.pos", [POS_HEADER.replace("GPST", "JST"), "2026/03/04 23:20:00.000, -44.25, 70.5, 500.0, 1, 9"]),
        ("a.pos", [POS_HEADER, "2408 310818.000 -44.25 70.5 500.0 1 9"]),
        ("a.pos", [POS_HEADER.replace("GPST", "UTC"), "2408 310800.000 -44.25 70.5 500.0 1 9"]),
    ],
)
def test_gnss_file_is_converted_to_utc_and_sea_level(read_content, name, lines):
    trajectory = read_content(name, *lines)
    assert trajectory.fixes[0, [0, 1, 2, 4]].tolist() == pytest.approx([START_S, -44.25, 70.5, 500 - GEOID_M], abs=1e-3)
    assert trajectory.position_error_m < 1


@pytest.mark.parametrize(
    ("lines", "attitude_deg"),
    [
        (["# image name,latitude [decimal degrees],longitude [decimal degrees],altitude [meter],omega [degrees],"
          "phi [degrees],kappa [degrees]", "a 1.JPG,0,69,500,0,-5,-90"], (0, 5, 90)),
        (["# CRS", "#Label,X/Longitude,Y/Latitude,Z/Altitude,Yaw,Pitch,Roll", "a 1.JPG,69,0,500,90,5,0"], (0, 5, 90)),
        (["WGS84 UTM 42N", "a 1.JPG 500000 0 500 90 5 0"], (0, 5, 90)),
        (["#name latitude/Y longitude/X height/Z yaw pitch roll SAlt", "a 1.JPG 0 69 500 90 5 0 0"], (0, 5, 90)),
        (["a 1.JPG,0,69,500,0,-5,-90"], (None, None, None)),
    ],
    ids=["Pix4D", "Metashape", "OpenDroneMap", "Mission Planner", "no header"],
)  # fmt: skip
def test_geotag_list_gives_the_pose_of_each_name(read_content, lines, attitude_deg):
    trajectory = read_content("geotags.txt", *lines)
    pose = trajectory.interpolate_pose(trajectory.geotag_times_s["a 1.JPG"])
    assert (pose.lat_deg, pose.lon_deg, pose.altitude_m) == pytest.approx((0, 69, 500))
    assert (pose.roll_deg, pose.pitch_deg, pose.yaw_deg) == pytest.approx(attitude_deg, abs=1e-6)
    assert "sea level" in trajectory.notes[0]


@pytest.mark.parametrize(
    "lines",
    [
        ["SourceFile,GPSLatitude,GPSLatitudeRef,GPSLongitude,GPSLongitudeRef", "a.jpg,44.25,South,70.5,W"],
        ["image,lat,lon,time", "a.jpg,-44.25,-70.5,14:20:00"],
        ["image,lat,lon,time", "a.jpg,-44.25,-70.5,310818.2"],
        ["a.jpg -44,25 -70,5 500,0"],
    ],
    ids=["hemispheres", "time of day", "second of week", "decimal commas"],
)
def test_geotag_variants_give_the_same_position(read_content, lines):
    trajectory = read_content("geotags.txt", *lines)
    pose = trajectory.interpolate_pose(trajectory.geotag_times_s["a.jpg"])
    assert (pose.lat_deg, pose.lon_deg) == pytest.approx((-44.25, -70.5))


def test_photos_of_the_same_second_keep_their_own_geotags(read_content):
    rows = [f"{name},2026-03-04 14:20:00,1,{lon}" for name, lon in (("a.jpg", 2), ("b.jpg", 3))]
    trajectory = read_content("a.csv", "image,time,lat,lon", *rows)
    assert trajectory.interpolate_pose(trajectory.geotag_times_s["b.jpg"]).lon_deg == 3
