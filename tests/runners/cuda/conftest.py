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
    from endpoint.runners.cuda import graphs, recorder
    from tests.runners.cuda import interpreter

    counts = Counter()
    record = recorder.Recorder.record

    def counted(own, run):
        counts["graphs"] += 1
        return record(own, run) if torch.cuda.is_available() else Tape(run).replay

    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            interpreter.tape_launches(patch)
            patch.setattr(recorder, "has_graphs", lambda device: True)
            # The interpreter takes a second for each pass.
            patch.setattr(graphs, "_SIZES", (1,))
            patch.setattr(recorder, "Recorder", TapeRecorder)
            patch.setattr(recorder, "waits_on_device", lambda run: Tape(run).waits())
        patch.setattr(recorder.Recorder, "record", counted)
        yield counts
