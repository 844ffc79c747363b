"""Reads a Chrome trace, and checks what any viewer needs of one."""

import collections
import json

CATEGORIES = {"http": "request", "cli": "request", "scheduler": "scheduler", "WorkerProcess": "worker"}


def end(span):
    return span["ts"] + span["dur"]


class Trace:
    def __init__(self, path):
        events = json.loads(path.read_text())["traceEvents"]
        self.processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        self.spans = sorted((e for e in events if e["ph"] == "X"), key=lambda span: (span["ts"], -span["dur"]))
        named_threads = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
        open_spans = collections.defaultdict(list)
        for span in self.spans:
            prefix = span["name"].split(".")[0]
            thread = (span["pid"], span["tid"])
            assert span["cat"] == CATEGORIES.get(prefix, prefix) and span["dur"] >= 0
            assert span["pid"] in self.processes and thread in named_threads
            around = [other for other in open_spans[thread] if end(other) > span["ts"]]
            assert all(end(span) <= end(other) for other in around), "the spans of a thread must nest"
            open_spans[thread] = [*around, span]

    def names(self):
        return {span["name"] for span in self.spans}

    def named(self, name, pid=None):
        return [span for span in self.spans if span["name"] == name and pid in (None, span["pid"])]
