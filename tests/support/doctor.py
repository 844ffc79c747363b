"""Reads the report of `pypto-serving doctor`."""

import re


def verdicts(report):
    """Returns each check's name, and whether it passed."""
    lines = [re.fullmatch(r"  (\S.*?)  .*(ok|FAILED: .*)", line) for line in report.splitlines()]
    return {line[1]: line[2] for line in lines if line}
