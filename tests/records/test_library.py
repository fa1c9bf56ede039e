import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from tests.made_up_logs import tunecli
from tunecli.errors import LibraryError
from tunecli.files import locked
from tunecli.ops.codec import encode_task
from tunecli.ops.matmul import Matmul
from tunecli.records.effort import Effort
from tunecli.records.library import Changes, Library, default_folder, entry_line
from tunecli.records.library_entry import Entry
from tunecli.records.run_state import Offer
from tunecli.schedules.registry import space_for
from tunecli.targets.codec import encode_target
from tunecli.targets.target import CpuTarget, CudaTarget

TARGET = CpuTarget("x86_64-unknown-linux-gnu", "haswell", ("avx", "avx2", "fma"), 2)
SAMPLES = Path(__file__).parent / "samples"


def entry(m=8, rows=1, target=TARGET, **fields):
    task = Matmul(m, 8, 8)
    usual = {"config": {"template": "mine", "version": 1, "rows": rows}, "best_s": 1.0}
    return Entry(
        task=task.name,
        target="llvm -mcpu=haswell",
        hardware=encode_target(target),
        definition=encode_task(task),
        **{**usual, **fields},
    )


@pytest.fixture
def library():
    return Library(default_folder())


def only_file(library):
    (path,) = library.folder.glob("*.jsonl")
    return path


@pytest.mark.parametrize(
    "other",
    [
        replace(TARGET, threads=4),
        replace(TARGET, cpu="skylake"),
        replace(TARGET, features=("avx", "avx2")),
        CudaTarget(90),
    ],
)
def test_lookups_never_cross_targets(library, other):
    library.add([Offer(entry())])
    assert library.entries(other) == []
    assert library.entries(replace(TARGET, l3_bytes=1)) == [entry()]


def test_a_file_is_sorted_whatever_the_order_of_arrival(tmp_path):
    first, second = Library(tmp_path / "first"), Library(tmp_path / "second")
    assert first.add(Offer(entry(m)) for m in (3, 1, 2)) == Changes(added=3)
    for m in (2, 3, 1, 1):
        second.add([Offer(entry(m))])
    text = only_file(first).read_text()
    assert text == only_file(second).read_text()
    assert text.splitlines() == sorted(text.splitlines())


def test_the_better_config_stays_with_the_greater_effort(library):
    old = entry(rows=1, best_s=1.0, default_s=2.0, retimed=True, effort=Effort(trials_per_task=50))

    def winner(outranked=(), **fields):
        new = entry(rows=2, effort=Effort(trials_per_task=5, patience=3), **fields)
        merged = old.merged(new, outranked)
        assert merged.effort == Effort(trials_per_task=50, patience=3)
        return merged.config["rows"]

    assert winner(best_s=1.2, default_s=3.0, retimed=True) == 2, "a slow day, but a larger gain"
    assert winner(best_s=0.9, default_s=1.0, retimed=True) == 1
    assert winner(best_s=0.1, default_s=2.0) == 1, "one lucky trial"
    assert winner([old.config], best_s=1.5, default_s=2.0, retimed=True) == 2


def test_lines_of_a_newer_version_survive_and_damaged_ones_cost_only_themselves(library, caplog):
    library.add([Offer(entry(1))])
    newer, extended = '{"format_version":99}', entry_line(entry(2))[:-1] + ',"later":1}'
    with only_file(library).open("a") as file:
        file.write(f"<<<<<<< HEAD\r\n{newer}\r\n{extended}\r\n{entry_line(entry(4))[:50]}")
    library.add([Offer(entry(3))])
    assert [one.definition["m"] for one in library.entries(TARGET)] == [1, 2, 3]
    assert "upgrade" in caplog.text
    assert "damaged" in caplog.text
    assert len(library.prune(lambda _: False)) == 2
    assert {newer, extended} < set(only_file(library).read_text().splitlines())


@given(
    st.sampled_from(Entry.__struct_fields__), st.sampled_from([None, -1, "x", [], {}, {"a": []}])
)
def test_an_entry_with_any_field_spoilt_gives_no_traceback(tmp_path, field, value):
    folder = tmp_path / "spoilt"
    Library(folder).add([Offer(entry())])
    line = {**json.loads(entry_line(entry())), field: value}
    only_file(Library(folder)).write_text(json.dumps(line))
    for command in ("list", "export", "prune"):
        assert tunecli("library", command, "--library", folder).exit_code == 0


def test_four_writers_at_once_lose_no_entry(library):
    code = """
import sys, msgspec
from tunecli.records.library_entry import Entry
from tunecli.records.run_state import Offer
from tunecli.records.library import Library, default_folder
print(flush=True)
for line in sys.stdin:
    Library(default_folder()).add([Offer(msgspec.json.decode(line, type=Entry))])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for first, writer in enumerate(writers, 1):
        writer.stdin.writelines(f"{entry_line(entry(m))}\n" for m in range(first, 81, 4))
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 4
    assert sorted(one.definition["m"] for one in library.entries()) == list(range(1, 81))


def test_a_failed_write_leaves_the_old_file_whole(library, monkeypatch):
    library.add([Offer(entry(1))])

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(LibraryError, match="No space"):
        library.add([Offer(entry(2))])
    assert library.entries() == [entry(1)]
    assert not list(library.folder.glob("*.part"))


def test_a_rewrite_keeps_the_mode_and_clears_what_a_killed_writer_left(library):
    library.add([Offer(entry(1))])
    (file,) = library.folder.glob("*.jsonl")
    file.chmod(0o660)
    old, recent = (library.folder / f".tunecli-{name}.part" for name in ("old", "recent"))
    old.touch(), recent.touch()
    os.utime(old, (0, 0))
    library.add([Offer(entry(2))])
    assert file.stat().st_mode & 0o777 == 0o660
    assert list(library.folder.glob("*.part")) == [recent]


def test_bytes_that_are_not_utf_8_are_warned_of_and_never_rewritten(library, caplog):
    library.add([Offer(entry(1))])
    (file,) = library.folder.glob("*.jsonl")
    damaged = file.read_bytes().replace(b"mine", b"m\xefne")
    file.write_bytes(damaged)
    assert library.entries() == [] and "not UTF-8" in caplog.text
    library.add([Offer(entry(2))])
    assert damaged in file.read_bytes()


def test_readers_do_not_wait_for_a_writer(library):
    library.add([Offer(entry())])
    with locked(library.folder / ".lock", 0):
        assert library.entries(TARGET) == [entry()]
        with pytest.raises(LibraryError, match="holds the lock"):
            Library(library.folder, lock_wait_s=0).add([Offer(entry(2))])


def listed(*options):
    return json.loads(tunecli("library", "list", "--json", *options).stdout)["entries"]


def test_the_first_formats_of_log_and_library_still_open_and_agree():
    assert "3 added" in tunecli("library", "add", SAMPLES / "log-v1.jsonl").stdout
    assert "3 unchanged" in tunecli("library", "add", SAMPLES / "library-v1").stdout
    assert listed() == listed("--library", SAMPLES / "library-v1")
    assert "matmul_16x256x256" in tunecli("library", "list").stdout


def test_an_export_can_be_added_and_never_replaces_another_kind_of_file(library, tmp_path):
    library.add(Offer(entry(m)) for m in (1, 2, 30))
    file, copy = tmp_path / "configs.jsonl", tmp_path / "copy"
    assert tunecli("library", "export", "-o", file, "--task", "matmul_?x*").exit_code == 0
    assert tunecli("library", "--library", copy, "add", file).exit_code == 0
    assert Library(copy).entries() == [entry(1), entry(2)]
    assert tunecli("library", "export", copy).exit_code == 0
    assert tunecli("library", "export").stdout == only_file(Library(copy)).read_text()
    file.write_text("notes")
    assert tunecli("library", "export", file).exit_code == 2
    assert tunecli("library", "add", file).exit_code == 2
    assert file.read_text() == "notes"


def test_pruning_removes_stale_entries_and_keeps_those_it_cannot_judge(library):
    good = dict(space_for(Matmul(1, 8, 8), TARGET).defaults[0])
    newer = {**good, "version": good["version"] + 1}
    kept = [entry(1, config=good), entry(2), entry(3, config=newer)]
    library.add(map(Offer, [*kept, entry(4, config={**good, "version": 0})]))
    assert "Would remove 1 config" in tunecli("library", "prune", "--dry-run").stdout
    assert len(listed()) == 4
    tunecli("library", "prune")
    assert library.entries() == kept
    tunecli("library", "prune", "--task", "matmul_*")
    assert not list(library.folder.glob("*.jsonl"))


@pytest.mark.parametrize("size", ["m", "k", "n"])
@pytest.mark.parametrize("value", [0, -1])
def test_pruning_survives_an_entry_with_impossible_sizes(library, size, value):
    good = entry(1, config=dict(space_for(Matmul(1, 8, 8), TARGET).defaults[0]))
    definition = {**good.definition, size: value}
    library.add(map(Offer, [good, structs.replace(good, task="other", definition=definition)]))
    assert tunecli("library", "prune").exit_code == 0
    assert library.entries() == [good]
