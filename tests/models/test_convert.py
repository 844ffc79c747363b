"""`convert` gives the reference's tensors, and nothing that happens to it harms the input or passes for finished."""

import json
import os
import resource
import shutil
import subprocess

import pytest

from support import checkpoints
from support.deepseek import RELEASED, convert, digests, edit_tensor
from support.harness import BINARY, FIXTURES, TINY, refusal

EXPECTED = json.loads((FIXTURES / "deepseek-v4-tiny-w8a8/digests.json").read_text())
MARKER = ".pypto-w8a8-conversion.json"


def refused(source, output, *flags):
    return refusal("convert", "--input-dir", source, "--output-dir", output, *flags)


def test_the_tensors_are_exactly_the_references(deepseek_w8a8):
    assert digests(deepseek_w8a8) == EXPECTED
    assert (deepseek_w8a8 / "tokenizer.json").read_bytes() == (RELEASED / "tokenizer.json").read_bytes()


def test_a_dry_run_writes_nothing(tmp_path):
    assert "3 of 3 shards to write" in convert(tmp_path / "out", "--dry-run")
    assert not any(tmp_path.iterdir())


def test_a_conversion_killed_mid_shard_is_refused_at_load_and_resumes(tmp_path, deepseek_w8a8):
    limit = max(path.stat().st_size for path in deepseek_w8a8.glob("*.safetensors")) - 1
    killed = subprocess.run(
        [BINARY, "convert", "--input-dir", RELEASED, "--output-dir", tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert killed.returncode < 0
    assert "unfinished conversion" in refusal("--model", tmp_path, "--prompt", "a")
    assert "--resume" in refused(RELEASED, tmp_path)
    convert(tmp_path, "--resume")
    assert digests(tmp_path) == EXPECTED
    assert {path.name for path in tmp_path.glob(".*")} == {MARKER}


def test_resuming_writes_only_what_is_missing_or_cut(tmp_path, deepseek_w8a8):
    output = shutil.copytree(deepseek_w8a8, tmp_path / "out")
    os.truncate(output / "model-00002-of-00003.safetensors", 100_000)
    assert "1 of 3 shards to write" in convert(output, "--resume")
    assert digests(output) == EXPECTED

    source = checkpoints.copy(tmp_path, RELEASED)
    os.utime(source / "model-00003-of-00003.safetensors")
    (output / "generation_config.json").write_text("{}")
    assert "1 of 3 shards to write" in convert(output, "--resume", source=source)
    assert (output / "generation_config.json").read_text() == "{}"
    checkpoints.edit_json(source / "config.json", swiglu_limit=7.0)
    assert "another checkpoint" in refused(source, output, "--resume")


def test_a_large_stray_file_is_left_behind_and_a_broken_link_is_named(tmp_path):
    source = checkpoints.copy(tmp_path, RELEASED)
    with (source / "core").open("wb") as stray:
        stray.truncate(1 << 30)
    assert '"core" is too large' in convert(tmp_path / "out", "--dry-run", source=source)
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.json").symlink_to("gone")
    assert "tokenizer.json" in refused(source, tmp_path / "out")


def test_the_input_is_never_written_to(tmp_path, deepseek_w8a8):
    source = checkpoints.copy(tmp_path, RELEASED)
    (tmp_path / "link").symlink_to(source)
    for output in (source, source / "sub", tmp_path, tmp_path / "link", tmp_path / "new/../model"):
        assert "same folder" in refused(source, output, "--resume")
    output = shutil.copytree(deepseek_w8a8, tmp_path / "out")
    for name in ("config.json", "model-00001-of-00003.safetensors"):
        (output / name).unlink()
        (output / name).symlink_to(source / name)
    before = {path: path.read_bytes() for path in source.iterdir()}
    convert(output, "--resume", source=source)
    assert {path: path.read_bytes() for path in source.iterdir()} == before


def test_what_cannot_be_converted_is_named(tmp_path, deepseek_w8a8):
    assert "is not DeepSeek V4" in refused(TINY, tmp_path / "out")
    assert "W8A8 already" in refused(deepseek_w8a8, tmp_path / "out")
    (tmp_path / "notes.txt").write_text("mine")
    assert "is not empty" in refused(RELEASED, tmp_path, "--resume")


@pytest.mark.parametrize("name", ["layers.2.attn.wq_b.weight", "layers.1.ffn.experts.3.w1.scale"])
def test_nan_in_a_weight_or_a_scale_is_refused(tmp_path, name):
    source = checkpoints.copy(tmp_path, RELEASED)
    edit_tensor(source, name, lambda dtype, shape, data: (dtype, shape, data[:-1] + b"\xff"))
    for message in (refused(source, tmp_path / "out"), refusal("--model", source, "--prompt", "a")):
        assert name.rpartition(".")[0] in message and "NaN" in message


def test_a_newer_markers_format_is_refused(tmp_path, deepseek_w8a8):
    model = checkpoints.copy(tmp_path, deepseek_w8a8)
    checkpoints.edit_json(model / MARKER, pypto_serving_format=2)
    assert "has format 2" in refusal("--model", model, "--prompt", "a")
