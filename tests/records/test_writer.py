import errno
import json
import os

import pytest

from tests.made_up_logs import encoded, failed, header, timed, whole_run
from tunecli.errors import LogError
from tunecli.records.writer import LogWriter


def test_a_log_cut_at_any_byte_keeps_its_whole_lines_and_takes_more(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    log, lines = tmp_path / "run.jsonl", [encoded([one]) for one in whole_run()[:3]]
    whole, more = b"".join(lines), timed(9, "conv", 1.0)
    for cut in range(len(lines[0]) - 1, len(whole) + 1):
        log.write_bytes(whole[:cut])
        writer = LogWriter(log, create=False)
        writer.mend()
        writer.append(more)
        writer.close()
        kept = whole[: whole.rindex(b"\n", 0, cut + 1) + 1]
        assert log.read_bytes() == kept + encoded([more])


def test_a_write_that_runs_out_of_room_is_taken_back(tmp_path, monkeypatch):
    writer = LogWriter(tmp_path / "run.jsonl", create=True)
    writer.start(header(), overwrite=False)
    room, write = [10], os.write

    def write_what_fits(descriptor, data):
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: room.pop()])

    with monkeypatch.context() as patch, pytest.raises(LogError, match=r"No space.*resume"):
        patch.setattr(os, "write", write_what_fits)
        writer.append(timed(1, "conv", 1.0))
    writer.close()
    assert writer.path.read_bytes() == encoded([header()])


def test_text_that_is_not_unicode_is_written_escaped(tmp_path):
    writer = LogWriter(tmp_path / "run.jsonl", create=True)
    writer.append(failed(1, "conv", message=os.fsdecode(b"caf\xe9")))
    writer.close()
    assert json.loads(writer.path.read_bytes())["error"]["message"] == "caf\\udce9"
