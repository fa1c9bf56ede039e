import os
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xxhash

from tests import models
from tests.models import assert_close, compiled, expected_outputs
from tests.programs import counted_rows, evaluated
from tunecli.artifact import tcm
from tunecli.artifact.cache import Cache
from tunecli.artifact.tcm import ModelFile, write_artifacts
from tunecli.errors import ModelError, TargetError, UsageError
from tunecli.runtime.model import load
from tunecli.targets.cpu.host import why_not_runnable

SAMPLE = Path(__file__).parent / "samples" / "lookup-v1.tcm"
"""`models.lookup`, compiled for `llvm -mcpu=x86-64 -num-cores=2` in format version 1."""
SAMPLE_2 = SAMPLE.with_name("counted-rows-v2.tcm")
"""`programs.counted_rows`, compiled for that target and for x86-64-v3, in format version 2."""


def test_a_file_of_version_1_still_runs():
    if reason := why_not_runnable(ModelFile(SAMPLE).targets[0]):
        pytest.skip(reason)
    inputs = {"ids": np.array([0, 49, -1, 7, 7, 20])}
    assert_close(load(SAMPLE, 2).run(None, inputs), expected_outputs(models.lookup(), inputs))


def test_a_file_of_version_1_needs_no_onnx_runtime_for_its_fallbacks(monkeypatch, tmp_path, caplog):
    """The sample is Relu and then Unique, compiled for `llvm -mcpu=x86-64 -num-cores=1`."""
    sample = SAMPLE.with_name("unique-v1.tcm")
    if reason := why_not_runnable(ModelFile(sample).targets[0]):
        pytest.skip(reason)
    monkeypatch.setattr("tunecli.runtime.fallback_engines.onnx_runtime", lambda: None)
    load(sample).save(tmp_path / "new.tcm")
    for path in (sample, tmp_path / "new.tcm"):
        (found,) = load(path).run(None, {"x": np.array([2, -1, 2, -3], np.float32)})
        assert found.tolist() == [0, 2]
    assert "Unique runs in ONNX's reference evaluator" in caplog.text


def test_a_file_of_version_2_still_runs():
    if reason := why_not_runnable(ModelFile(SAMPLE_2).targets[0]):
        pytest.skip(reason)
    feed = {"x": np.arange(28, dtype=np.float32).reshape(7, 4), "count": np.array(3)}
    assert_close(load(SAMPLE_2, 2).run(None, feed), evaluated(counted_rows(), feed))


def test_a_file_of_version_1_can_be_saved_as_the_latest(tmp_path):
    old = ModelFile(SAMPLE).artifact(0)
    write_artifacts([old], tmp_path / "new.tcm")
    new = ModelFile(tmp_path / "new.tcm").artifact(0)
    assert (new.plan, new.code, bytes(new.weights)) == (old.plan, old.code, bytes(old.weights))


@pytest.fixture
def mappable(tmp_path, monkeypatch):
    monkeypatch.setattr(tcm, "_LEAST_MAPPED_BYTES", 0)
    compiled(models.dense).save(tmp_path / "model.tcm")
    return tmp_path / "model.tcm"


@pytest.mark.parametrize("cache_works", [True, False])
def test_a_loaded_model_keeps_its_weights_when_its_file_is_overwritten(
    mappable, cache_works, monkeypatch
):
    if not cache_works:
        monkeypatch.setenv("TUNECLI_CACHE", f"{mappable}/cache")
    model, inputs = load(mappable), models.inputs_of(compiled(models.dense))
    assert model.artifact.weights.flags.writeable != cache_works
    for content in (mappable.read_bytes()[::-1], b""):
        mappable.write_bytes(content)
        assert_close(model.run(None, inputs), expected_outputs(models.dense(), inputs))


def test_loads_share_one_copy_which_follows_the_file(mappable):
    def copies():
        return [(path.name, path.stat().st_ino) for path in Cache().folder.glob("*.tcm")]

    load(mappable)
    first = copies()
    load(mappable)
    assert copies() == first and len(first) == 1
    compiled(models.lookup).save(mappable)
    assert load(mappable).get_inputs()[0].name == "ids" and len(copies()) == 1


def test_damage_to_the_copy_is_mended_and_damage_to_the_original_is_named(mappable):
    def damage(path):
        path.write_bytes(path.read_bytes()[:-200] + bytes(range(200)))

    inputs = models.inputs_of(load(mappable))
    damage(*Cache().folder.glob("*.tcm"))
    assert_close(load(mappable).run(None, inputs), expected_outputs(models.dense(), inputs))
    damage(mappable)
    with pytest.raises(ModelError, match=r"model\.tcm is damaged"):
        load(mappable)
    assert Cache().entries() == []


def test_a_compiled_model_is_told_from_an_onnx_one(tmp_path):
    (tmp_path / "model").write_bytes(SAMPLE.read_bytes())
    (tmp_path / "model.onnx").write_bytes(models.dense().SerializeToString())
    for name, expected in {"model": True, "model.onnx": False, "no.tcm": True, "no": False}.items():
        assert tcm.is_compiled(tmp_path / name) == expected
    assert tcm.is_compiled(SAMPLE.read_bytes()) and not tcm.is_compiled(b"")


def test_a_loaded_model_saves_the_same_bytes(tmp_path):
    compiled(models.with_fallbacks).save(tmp_path / "first.tcm")
    load(tmp_path / "first.tcm").save(tmp_path / "new" / "second.tcm")
    assert (tmp_path / "new" / "second.tcm").read_bytes() == (tmp_path / "first.tcm").read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: models.dense().SerializeToString(), "not a compiled model.*tunecli compile"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:20], "damaged: it is cut short"),
        (lambda data: data[:-1], "damaged: it has"),
        (lambda data: data + b"\n", "damaged: it has"),
        (lambda data: data.replace(b"\r\n", b"\n"), "text mode"),
        (lambda data: data[:-40] + b"x" + data[-39:], "checksum"),
        (lambda data: data[:8] + b"\x63" + data[9:], "format version 99.*upgrade tunecli"),
        (lambda data: data[:32] + b"\xff" * 8 + data[40:], "damaged: it has"),
    ],
)
def test_a_bad_file_is_explained(change, message, tmp_path):
    (tmp_path / "bad.tcm").write_bytes(change(SAMPLE.read_bytes()))
    with pytest.raises(ModelError, match=message):
        load(tmp_path / "bad.tcm")


def test_a_missing_file_and_a_folder_are_explained(tmp_path):
    for path in (tmp_path / "absent.tcm", tmp_path):
        with pytest.raises(ModelError, match="cannot read"):
            load(path)


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE_2], ids=["version 1", "version 2"])
def test_no_damage_goes_unnoticed(sample, tmp_path):
    rng, data = np.random.default_rng(0), sample.read_bytes()
    for at in [
        *range(48),
        *range(len(data) - 1, len(data) - 600, -40),
        *rng.integers(len(data), size=80),
    ]:
        flipped = data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :]
        for damaged in (flipped, data[:at], data[:at] + data[at + 1 :]):
            (tmp_path / "bad.tcm").write_bytes(damaged)
            with pytest.raises(ModelError):
                ModelFile(tmp_path / "bad.tcm").artifacts()


def test_a_malformed_header_under_a_right_checksum_is_read_or_refused(tmp_path):
    rng, data = np.random.default_rng(0), SAMPLE.read_bytes()
    (header_bytes,) = struct.unpack_from("<Q", data, 16)
    refused = 0
    for at in rng.integers(40, 40 + header_bytes, size=300):
        body = data[:at] + bytes([rng.choice(list(b'09-"{}[],:x\xff'))]) + data[at + 1 : -16]
        (tmp_path / "bad.tcm").write_bytes(body + xxhash.xxh3_128_digest(body))
        try:
            ModelFile(tmp_path / "bad.tcm").artifact(0)
        except ModelError as error:
            refused += "header is malformed" in str(error)
    assert refused > 150


def test_a_cpu_that_lacks_a_feature_is_told_which(tmp_path):
    artifact = compiled(models.dense).artifact
    target = replace(artifact.target, features=(*artifact.target.features, "future-vectors"))
    write_artifacts([replace(artifact, target=target)], tmp_path / "model.tcm")
    with pytest.raises(TargetError, match=r"lacks future-vectors.*compile it again"):
        load(tmp_path / "model.tcm")


def test_a_failed_save_leaves_the_old_file_and_no_scraps(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "model.tcm").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UsageError, match=r"cannot write .*No space left"):
        compiled(models.dense).save(tmp_path / "model.tcm")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [
        ("model.tcm", b"old")
    ]


def test_saving_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "latest.tcm").symlink_to("v2.tcm")
    compiled(models.dense).save(tmp_path / "latest.tcm")
    assert (tmp_path / "latest.tcm").is_symlink() and load(tmp_path / "v2.tcm").get_inputs()
