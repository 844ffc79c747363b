"""DeepSeek's fixtures, and safetensors files as raw bytes, since NumPy's loader lacks their 8-bit floats."""

import hashlib
import json
import struct

import make_deepseek_shape
from support.harness import FIXTURES, run

RELEASED = FIXTURES / "deepseek-v4-tiny"
W8A8_EXPECTED = FIXTURES / "deepseek-v4-tiny-w8a8/expected.json"
DP_RANKS = ["--dp", 8, "--ep", 8, "--tp", 1]
NGRAM = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}']
# This setting gives the stand-in for CANN the fused operators.
FUSED = {"STANDIN_CUSTOM_OPS": 1}
# A layer's launches are counted from the end of the one before, so there is one more layer than there are kinds.
LAYERS = {"num_hidden_layers": 4, "compress_ratios": [0, 0, 4, 128, 0], "n_routed_experts": 8}
# The sizes that no fused operator has a rule for.
NARROW = {"num_attention_heads": 8, "o_groups": 2, "o_lora_rank": 64, "q_lora_rank": 64, "moe_intermediate_size": 64}


def random_model(folder, sparse=False, **sizes):
    make_deepseek_shape.write(folder, make_deepseek_shape.make_config(full_size=False) | LAYERS | sizes, sparse)
    return folder


def mtp(depth):
    return ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": depth})]


def convert(output, *flags, source=RELEASED):
    result = run("convert", "--input-dir", source, "--output-dir", output, *flags)
    assert result.returncode == 0, result.stderr
    return result.stderr


def read_shard(path):
    """Returns each tensor's type, shape and bytes."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = {name: entry for name, entry in json.loads(data[8:start]).items() if name != "__metadata__"}
    body = memoryview(data)[start:]
    return {name: (e["dtype"], e["shape"], bytes(body[slice(*e["data_offsets"])])) for name, e in header.items()}


def write_shard(path, tensors):
    header = {}
    end = 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(data for _, _, data in tensors.values()))


def edit_tensor(folder, name, change):
    """Rewrites one tensor. `change` takes its type, shape and bytes, and returns new ones, or None to remove it."""
    path = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = read_shard(path)
    tensors[name] = change(*tensors[name])
    write_shard(path, {name: tensor for name, tensor in tensors.items() if tensor})


def digests(folder):
    """Returns a hash of the config, and for each shard a hash of its tensors that does not depend on their order."""

    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True, default=bytes.hex).encode()).hexdigest()

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["ignore"].sort()
    shards = {path.name: digest(read_shard(path)) for path in sorted(folder.glob("*.safetensors"))}
    return shards | {"config.json": digest(config)}
