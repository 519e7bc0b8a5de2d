from collections import Counter

import pytest
import torch

from tests.device import Tape, TapeRecorder


@pytest.fixture(scope="session", autouse=True)
def _interpreter():
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        from tests.runners.cuda import interpreter

        interpreter.speed_up()


@pytest.fixture(scope="module")
def captures():
    """Passes are then recorded and replayed as on a GPU. Counts the recordings."""
    from endpoint.runners.cuda import startup
    from endpoint.runners.stock import graphs
    from tests.runners.cuda import interpreter

    counts = Counter()
    record = graphs.Recorder.record

    def counted(recorder, run):
        counts["graphs"] += 1
        return record(recorder, run) if torch.cuda.is_available() else Tape(run).replay

    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            interpreter.tape_launches(patch)
            patch.setattr(startup, "captures", lambda device: True)
            patch.setattr(graphs, "Recorder", TapeRecorder)
            patch.setattr(graphs, "waits_on_device", lambda run: Tape(run).waits())
        patch.setattr(graphs.Recorder, "record", counted)
        yield counts
