from benchmarks.soak import soak


def test_a_short_soak():
    report = soak(requests=240, clients=64, rounds=2)
    assert report.problems == []
    assert set(report.injected) == {"exception", "out of memory", "NaN"}
    assert {"sampled", "greedy", "constrained", "cancelled", "bad", "poisoned"} <= set(report.outcomes)
