from builders import read_csv_rows
from edgecount.outputs import write_run_outputs
from edgecount.storage import FlightDatabase, FrameResult, FrameRow, RunMetadata
from edgecount.structures import Detections


def test_tables_hold_the_stored_values_and_escape_names(tmp_path):
    with FlightDatabase.create(tmp_path / "flight.db", ("=1+1", 'a,"b" 5%d'), RunMetadata("count")) as database:
        boxes = Detections.from_arrays([(1.25, 2), (3, 4)], [(5, 6), (7, 8)], [0.5, 0.75], [1, 0])
        points = Detections.from_arrays([(x, 1) for x in range(300)])
        database.add_frame(FrameResult(FrameRow(0, "-x,nan\n%s.jpg", "used", 2, time_s=1.5, lat=-63.4, lon=-57), boxes))
        database.add_frame(FrameResult(FrameRow(1, "bad.jpg", "failed", error="truncated"), Detections.from_arrays()))
        database.add_frame(FrameResult(FrameRow(2, "empty.jpg", "used", 0), Detections.from_arrays()))
        database.add_frame(FrameResult(FrameRow(3, "many.jpg", "used", 300), points))
        database.commit(duration_s=1)
    summary = write_run_outputs(tmp_path)

    frames, detections = read_csv_rows(tmp_path / "frames.csv"), read_csv_rows(tmp_path / "detections.csv")
    assert [(row["count"], row["count_=1+1"]) for row in frames] == [("2", "1"), ("", ""), ("0", "0"), ("300", "300")]
    assert [frames[0][key] for key in ("time_utc", "lat", "height_m")] == ["1970-01-01T00:00:01.500Z", "-63.4", ""]
    expected_cells = ["0", "'-x,nan\n%s.jpg", 'a,"b" 5%d', "0.500", "1.25", "2.00", "5.00", "6.00", "", "", ""]
    assert list(detections[0].values())[:11] == expected_cells
    assert detections[1]["species"] == "'=1+1"
    assert [(row["frame"], float(row["x"]), row["w"]) for row in detections[2:]] == [("3", x, "") for x in range(300)]
    assert (summary.detections, summary.frames["used"], summary.frames["failed"]) == (302, 3, 1)
