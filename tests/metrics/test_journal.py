import io
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from forge_ray.errors import BadInput, ForgeError
from forge_ray.metrics.hub.recover import recover
from forge_ray.metrics.journal import segments as journal
from forge_ray.metrics.journal.segments import Journal
from forge_ray.storage import Folder
from tests.support.watching import submit


def fill(writer, first, count, merge=True):
    writer.append(
        [{"step": step, "time": 0.0, f"loss/{step % 3}": 1.0} for step in range(first, first + count)]
    )
    if merge:
        writer.merge_small_segments()


def steps(tables):
    return [step for table in tables for step in table["step"].to_pylist()]


def test_files_stay_few_and_a_reader_resumes_anywhere(tmp_path):
    submission, chance, written = submit(tmp_path), random.Random(0), 0
    writer = Journal(submission)
    for _ in range(300):
        writer = Journal(submission) if chance.random() < 0.05 else writer
        fill(writer, written, count := chance.choice([1, 1, 2, 30]))
        written += count
    assert len((submission.folder / "journal").names()) < 30
    for start in (0, 1, 777, written - 1, written):
        assert steps(Journal(submission).tables(start)) == list(range(start, written))


def test_a_reader_outlives_a_merge(tmp_path):
    submission = submit(tmp_path)
    writer = Journal(submission)
    for step in range(15):
        fill(writer, step, 1)
    reading = Journal(submission).tables()
    first = next(reading)
    fill(writer, 15, 1)
    assert steps([first, *reading]) == list(range(16))


def test_a_merge_cut_short_repeats_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "delete", lambda *_: None)
    submission = submit(tmp_path)
    for step in range(40):
        fill(Journal(submission), step, 1)
    assert steps(Journal(submission).tables()) == list(range(40))


def test_newer_damaged_and_lost_segments_are_named(tmp_path, monkeypatch):
    submission = submit(tmp_path)
    folder, writer = submission.folder / "journal", Journal(submission)
    fill(writer, 0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(journal, "FORMAT_VERSION", 2)
        fill(writer, 1, 1)
    with pytest.raises(BadInput, match="newer forge-ray"):
        list(writer.tables())
    folder.write(folder.names()[0], b"not parquet")
    with pytest.raises(ForgeError, match=r"01\.parquet is damaged"):
        list(writer.tables())
    folder.delete(folder.names()[0])
    with pytest.raises(ForgeError, match="lost the segment"):
        list(writer.tables())


def test_files_that_a_copy_left_beside_the_segments_are_passed_over(tmp_path):
    submission = submit(tmp_path)
    fill(Journal(submission), 0, 1)
    folder = submission.folder / "journal"
    for name in (f"._{folder.names()[0]}", "000000000000-000000000001 (copy).parquet", "mine.parquet"):
        folder.write(name, b"other")
    assert steps(Journal(submission).tables()) == [0]


@pytest.mark.parametrize(
    ("columns", "metadata"),
    [
        (
            {"time": [0.0], "seconds": [1.0], "step": [1]},
            {"format_version": "1"},
        ),  # a step without its totals
        ({"time": [0.0]}, None),
        ({"time": [0.0]}, {"format_version": "x"}),
        ({"time": ["noon"]}, {"format_version": "1"}),
        ({"time": [0.0, 1.0]}, {"format_version": "1"}),
        ({"time": [0.0], "event": ["{"]}, {"format_version": "1"}),
        ({"time": [0.0], "event": ["{}"]}, {"format_version": "1"}),
    ],
)
def test_sound_parquet_that_is_no_segment_is_named(tmp_path, columns, metadata):
    submission, sink = submit(tmp_path), io.BytesIO()
    pq.write_table(pa.table(columns, metadata=metadata), sink)
    (submission.folder / "journal").write(journal.Segment(0, 1).name, sink.getvalue())
    with pytest.raises(ForgeError, match="is damaged"):
        recover(submission)


def test_a_flipped_bit_never_changes_a_value(tmp_path):
    submission, chance = submit(tmp_path), random.Random(0)
    folder, times = submission.folder / "journal", [chance.random() for _ in range(50)]
    Journal(submission).append([{"time": time} for time in times])
    [name] = folder.names()
    sound, outcomes = folder.read(name), set()
    for at in range(len(sound)):
        folder.write(
            name, sound[:at] + bytes([sound[at] ^ 1 << chance.randrange(8)]) + sound[at + 1 :], sync=False
        )
        try:
            [table] = Journal(submission).tables()
            outcomes.add(table["time"].to_pylist() == times)
        except ForgeError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
