"""Splits a matrix of test cases between the default suite and `--full`."""

import pytest


def matrix(cases, always):
    """Returns `cases` as pytest parameters. Those that `always` does not list are marked `full`."""
    cases = list(cases)
    assert all(case in cases for case in always)
    return [pytest.param(*case, marks=[] if case in always else pytest.mark.full) for case in cases]
