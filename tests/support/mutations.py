"""Seeded damage to files, for test_fuzz.py. Most of it keeps a file well-formed, so that it gets past the parser."""

import copy
import json
import math
import struct

NUMBERS = [0, -1, 1, 2, 3, 31, 2**16, 2**24, 2**31, 2**32, 2**62, 2**63, 2**64 - 1, 0.5, -0.5, 1e-45, 1e38, 1e300]
OTHERS = [None, True, False, "", "../x", "\0", "中", [], [0], [[]], {}, {"a": None}]
TYPES_BY_WIDTH = [["I8", "U8", "BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0"], ["BF16", "F16", "I16"], ["F32", "I32", "U32"]]
TYPES_BY_WIDTH += [["I64", "F64", "U64"]]


def damage_value(rng, root):
    """Changes one place in parsed JSON, and says how. A random walk keeps large tables from hiding the few keys."""
    holder = root
    path = []
    while True:
        path.append(key := rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder))))
        value = holder[key]
        if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
            break
        holder = value
    if rng.random() < 0.1:
        del holder[key]
        return f"{path} removed"
    if type(value) in (int, float) and rng.random() < 0.9:
        holder[key] = rng.choice([value + 1, value - 1, value * 2, value // 2] * 3 + NUMBERS)
    elif isinstance(value, bool):
        holder[key] = not value
    else:
        holder[key] = copy.deepcopy(rng.choice(OTHERS + NUMBERS[:3]))
    return f"{path} = {holder[key]!r}"


def damage_bytes(rng, data, within):
    """Cuts `data` short, or overwrites a few of its first `within` bytes."""
    at = rng.randrange(min(within, len(data)))
    if rng.random() < 0.2:
        return data[:at], f"cut at {at}"
    patch = rng.choice([b"\xff" * 4, b"\0" * 4, b"\xff" * 8, rng.randbytes(1), rng.randbytes(4)])
    at -= at % len(patch)
    return data[:at] + patch + data[at + len(patch) :], f"{patch} at {at}"


def damage_json(rng, data):
    if rng.random() < 0.1:
        return damage_bytes(rng, data, len(data))
    value = json.loads(data)
    changes = [damage_value(rng, value) for _ in range(rng.choice([1, 1, 2])) if value]
    return json.dumps(value).encode(), ", ".join(changes)


def damage_shard(rng, data):
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    body = bytearray(data[start:])
    name = rng.choice([name for name in header if name != "__metadata__"])
    entry = header[name]
    match rng.choice(["bytes", "header", "type", "shape", "name", "values", "values"]):
        case "bytes":
            return damage_bytes(rng, data, rng.choice([16, start]))
        case "header":
            change = damage_value(rng, header)
        case "type":
            change = entry["dtype"] = rng.choice(next(types for types in TYPES_BY_WIDTH if entry["dtype"] in types))
        case "shape":
            count = math.prod(entry["shape"])
            change = entry["shape"] = rng.choice([entry["shape"][::-1], [count], [1, count], [count, 1, 1]])
        case "name":
            change = rng.choice([name + "_scale", name.replace("weight", "bias") + "x", ""])
            header[change] = header.pop(name)
        case _:
            first, end = entry["data_offsets"]
            change = rng.choice([b"\xff", b"\0", b"\x7f", b"\x80", b"\x80\x7f"])
            body[first:end] = (change * (end - first))[: end - first]
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body, f"{name}: {change!r}"
