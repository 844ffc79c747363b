"""What the router and the ranks read at start-up cannot change beneath them."""

import json
import os
import shutil
import signal

import pytest

from support import bundles, checkpoints
from support.harness import FIXTURES, Server

CHOICE = {"structured_outputs": {"choice": ["yes", "no"]}, "max_tokens": 8}
PLAIN = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0}
SHARD = "model-00001-of-00002.safetensors"


def shuffle_vocabulary(path):
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = dict(zip(vocab, reversed(vocab.values()), strict=True))
    path.write_text(json.dumps(tokenizer))


@pytest.mark.parametrize("change", [os.unlink, shuffle_vocabulary])
def test_the_tokenizer_is_read_once(server, tmp_path, change):
    model = checkpoints.copy(tmp_path)
    expected = server.complete("a", **CHOICE)
    assert expected["text"] in ("yes", "no")
    with Server("--tp", 2, model=model) as changed:
        change(model / "tokenizer.json")
        assert changed.complete("a", **CHOICE) == expected
        changed.kill_and_wait(0)
        assert changed.complete("a", **CHOICE) == expected


def edit_shard(model, edit):
    """Lets `edit` change a shard's header and data in place. The file keeps its size and times."""
    path = model / SHARD
    stat = path.stat()
    stored = path.read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    header = json.loads(stored[8:start])
    data = bytearray(stored[start:])
    edit(next(info for name, info in header.items() if name.endswith("down_proj.weight")), data)
    path.write_bytes(stored[:8] + json.dumps(header, separators=(",", ":")).encode().ljust(start - 8) + data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def flip_a_late_bit(tensor, data):
    data[tensor["data_offsets"][1] - 2] ^= 1


def swap_the_last_two_rows(tensor, data):
    end = tensor["data_offsets"][1]
    row = 2 * tensor["shape"][1]
    data[end - 2 * row : end] = data[end - row : end] + data[end - 2 * row : end - row]


def relabel(tensor, _):
    tensor["dtype"] = "F16"


@pytest.mark.parametrize(
    ("tp", "change"),
    [
        (1, lambda model: edit_shard(model, flip_a_late_bit)),
        (2, lambda model: edit_shard(model, swap_the_last_two_rows)),
        (1, lambda model: edit_shard(model, relabel)),
        (1, lambda model: checkpoints.edit_json(model / "config.json", rope_theta=77)),
    ],
    ids=["one-bit", "swapped-rows", "type", "config"],
)
def test_a_restart_fails_after_any_change_to_the_model(tmp_path, tp, change):
    model = checkpoints.copy(tmp_path)
    with Server("--tp", tp, "--max-restarts", 1, model=model) as server:
        change(model)
        os.kill(server.worker(), signal.SIGKILL)
        assert server.wait_log("the checkpoint has changed|is back")[0] != "is back"
        assert server.process.wait() == 1


@pytest.mark.full
def test_a_restart_with_a_bundle_fails_after_a_change_to_the_weights(tmp_path):
    model = checkpoints.copy(tmp_path)
    with bundles.serve(bundles.make_bundle(tmp_path), "--max-restarts", 1, model=model) as server:
        edit_shard(model, flip_a_late_bit)
        os.kill(server.worker(), signal.SIGKILL)
        assert server.wait_log("the checkpoint has changed|is back")[0] != "is back"


def test_files_that_were_copied_back_still_load_and_an_adapter_is_not_read_again(tmp_path):
    model = checkpoints.copy(tmp_path)
    adapter = shutil.copytree(FIXTURES / "qwen3-tiny-lora", tmp_path / "adapter")
    with Server("--tp", 2, "--enable-lora", "--lora-modules", f"tuned={adapter}", model=model) as server:
        expected = server.complete("a", model="tuned", **PLAIN)
        shutil.copytree(model.rename(tmp_path / "old"), model, copy_function=shutil.copyfile)
        shutil.rmtree(adapter)
        server.kill_and_wait(0)
        assert server.complete("a", model="tuned", **PLAIN) == expected
