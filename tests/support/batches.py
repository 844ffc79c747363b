"""Batch files in a folder, and the commands that run them."""

import json

from support.harness import TINY

ENDLESS = {"prompt": [1], "max_tokens": 40_000, "ignore_eos": True}


def batch(folder, lines, *args, model=TINY):
    """Writes the input, and returns the command. A line that is bytes is written as it is."""
    folder.mkdir(exist_ok=True)
    written = [line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines]
    (folder / "in.jsonl").write_bytes(b"".join(line + b"\n" for line in written))
    return ["generate", "--model", model, "--input", folder / "in.jsonl", "--output", folder / "out.jsonl", *args]


def call(custom_id, url, **body):
    """Returns a line of a batch file in OpenAI's format."""
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def output(folder):
    return (folder / "out.jsonl").read_bytes()


def results(folder):
    return [json.loads(line) for line in output(folder).splitlines()]


def journal(folder):
    return folder / "out.jsonl.journal"


def journaled(folder):
    """Returns the answers in the journal's whole records."""
    records = journal(folder).read_bytes().split(b"\n")[1:-1] if journal(folder).exists() else []
    return [json.loads(record.split(b" ", 3)[3]) for record in records]


def files(folder):
    return sorted(path.name for path in folder.iterdir())
