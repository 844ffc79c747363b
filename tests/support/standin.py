"""The stand-in for CANN, for black-box tests. See docs/testing.md."""

import collections
import functools
import os
import subprocess

from support.harness import ROOT, TINY, Server

# These variables decide how the stand-in is installed. The rest are read as it runs.
LAYOUT = ("STANDIN_WITHOUT", "STANDIN_SPLIT_LIBRARIES", "STANDIN_CUSTOM_OPS")


@functools.cache
def installed(layout):
    command = [ROOT / "scripts/with-standin.sh", "env", "-0"]
    listed = subprocess.check_output(command, env=os.environ | dict(layout), text=True)
    variables = dict(entry.split("=", 1) for entry in listed.split("\0") if entry)
    return {name: value for name, value in variables.items() if name.startswith(("ASCEND_", "LD_LIBRARY_PATH"))}


def environment(**settings):
    """Returns the variables that make eight cards visible, with `settings`. CANN's logs stay out of the home folder."""
    settings = {name: str(value) for name, value in settings.items()}
    found = installed(tuple((name, settings[name]) for name in LAYOUT if name in settings))
    return found | {"ASCEND_PROCESS_LOG_PATH": found["ASCEND_HOME_PATH"] + "/log"} | settings


def server(*flags, model=TINY, ready=True, **settings):
    """Starts a server on the stand-in.

    Its steps are small unless `flags` say otherwise, since warm-up runs the largest.
    """
    small = ["--max-num-batched-tokens", 128, "--max-model-len", 1024]
    return Server("--backend", "npu", *small, *flags, model=model, env=environment(**settings), ready=ready)


def calls(log):
    return collections.Counter(log.read_text().split())
