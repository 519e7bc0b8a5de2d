from benchmarks.soak import soak
from benchmarks.traffic import KINDS


def test_a_short_soak():
    report = soak(requests=240, clients=64, rounds=2)
    assert report.problems == []
    assert set(report.injected) == {"exception", "out of memory", "NaN"}
    assert set(KINDS) <= set(report.outcomes)
