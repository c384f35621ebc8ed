"""Bounds on measured peaks that hold on a machine that may be busy."""

import memsaver

_RUNS = 8
# docs/benchmarks.md gives how far the lowest budget on offer has been passed, and how far a peak
# moves between runs.
MOST_WITH_A_WARNING, MOST_BY_NOISE = 1.25, 1.15


def assert_no_higher_peak(step, plain, *args, slack_bytes):
    """Fail only if every run of `step` peaks above every run of `plain`.

    The executor orders independent ops by chance, so one reading of either proves nothing.
    """
    own, theirs = [], []
    for _ in range(_RUNS):
        own.append(memsaver.measure(step, *args, runs=1).peak_bytes)
        theirs.append(memsaver.measure(plain, *args, runs=1).peak_bytes)
        if min(own) <= max(theirs) + slack_bytes:
            return
    raise AssertionError(f"peaks of {sorted(own)} bytes, where plain has {sorted(theirs)}")
