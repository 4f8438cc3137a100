import hashlib
import os
import signal
import sqlite3
from contextlib import closing
from importlib.util import find_spec

import pytest

import edgecount
from builders import read_csv_rows, write_image
from edgecount.pipeline import finalize_interrupted_run
from edgecount.pipeline.batch import compute_input_fingerprint
from edgecount.storage import FlightDatabase
from peers import require_dependency


class InterruptingProgress(edgecount.Progress):
    def __init__(self, interrupt_count):
        self.interrupt_count = interrupt_count
        self.done_counts = []

    def advance(self, done, total, status):
        self.done_counts.append(done)
        if done == self.interrupt_count:
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def commit_each_frame(monkeypatch):
    monkeypatch.setattr("edgecount.pipeline.writer._COMMIT_INTERVAL_S", -1)


@pytest.fixture
def photo_directory(tmp_path, colony):
    for index in range(12):
        write_image(tmp_path / f"in/{index}.jpg", colony[0][40 * index :][:200, 300:600])
    return tmp_path / "in"


def assert_same_tables(actual_directory, expected_directory, *other_names):
    for name in ("frames.csv", "detections.csv", *other_names):
        assert (actual_directory / name).read_bytes() == (expected_directory / name).read_bytes()


def test_the_input_fingerprint_has_the_format_of_stored_runs(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"12345")
    expected = hashlib.sha256(f"{tmp_path / 'a.jpg'}\x005\x00{tmp_path / 'b.jpg'}\x00-1\x00".encode()).hexdigest()
    assert compute_input_fingerprint([tmp_path / "a.jpg", tmp_path / "b.jpg"]) == expected


def test_count_resumes_after_its_last_commit_only_with_the_same_inputs(tmp_path, photo_directory):
    options = {"paths": photo_directory, "model": "penguin", "out": tmp_path / "out"}
    edgecount.count(photo_directory, model="penguin", out=tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        edgecount.count(**options, progress=InterruptingProgress(5))
    for change, conflict in ({"model": "sheep"}, "model"), ({"animal_px": 9}, "--animal-px"):
        with pytest.raises(edgecount.InputError, match=f"unfinished run with another {conflict};"):
            edgecount.count(**options | change)
    extra_path = write_image(photo_directory / "0a.jpg")
    with pytest.raises(edgecount.InputError, match="another set of files"):
        edgecount.count(**options)
    extra_path.unlink()
    progress = InterruptingProgress(None)
    assert edgecount.count(**options, progress=progress).complete
    assert progress.done_counts == list(range(6, 13))
    assert_same_tables(tmp_path / "out", tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    "scenario", [{"video": True, "fps": 5}, {"ground": "pasture", "walk_speed": 0.5, "animals": 60}]
)
def test_a_resumed_replay_gives_an_identical_census(tmp_path, monkeypatch, scenario):
    flight = edgecount.simulate_flight(
        tmp_path, width_px=320, height_px=240, lines=2, line_length=1.5, missed=0.1, **scenario
    )
    options = {"paths": flight.frames, "telemetry": flight.telemetry, "hfov": flight.hfov, "start": flight.start}
    options.update({"model": "penguin"} if "video" in scenario else {"labels": flight.labels})
    expected = edgecount.replay(out=tmp_path / "uninterrupted", **options)
    monkeypatch.setattr("edgecount.utils.cache._MAX_CACHED_KEYFRAMES", 1)
    for fraction in (0.3, 0.7):
        progress = InterruptingProgress(int(fraction * flight.frame_count))
        with pytest.raises(KeyboardInterrupt):
            edgecount.replay(out=tmp_path / "out", progress=progress, **options)
        finalize_interrupted_run(tmp_path / "out")
        with FlightDatabase.open(tmp_path / "out/flight.db") as database:
            assert 0 < len(database.read_animals()) < 1.2 * expected.animals
    assert edgecount.replay(out=tmp_path / "out", **options).animals == expected.animals
    assert_same_tables(tmp_path / "out", tmp_path / "uninterrupted", "animals.csv")
    with closing(sqlite3.connect(tmp_path / "out/flight.db")) as connection:
        assert connection.execute("SELECT count(*) FROM recall").fetchone() == (0,)


def test_a_cluster_gives_the_same_rows_as_one_machine_after_its_workers_are_killed(tmp_path, photo_directory):
    require_dependency(find_spec("distributed"), "pip install '.[cluster]'")
    from distributed import Client, LocalCluster

    (photo_directory / "5.jpg").write_bytes(b"broken")
    options = {"paths": photo_directory, "model": "penguin"}
    edgecount.count(**options, out=tmp_path / "local")
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path, "silence_logs": 60}
    with LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster, Client(cluster) as client:
        worker_pids = list(client.run(os.getpid).values())

        class KillingProgress(edgecount.Progress):
            def advance(self, done, total, status):
                if done in (1, 2):
                    os.kill(worker_pids.pop(), signal.SIGKILL)

        summary = edgecount.count(
            **options, out=tmp_path / "out", scheduler=cluster.scheduler_address, progress=KillingProgress()
        )
    assert not worker_pids and summary.frames["failed"] == 1
    assert_same_tables(tmp_path / "out", tmp_path / "local")
    assert [int(row["frame"]) for row in read_csv_rows(tmp_path / "out/frames.csv")] == list(range(12))
