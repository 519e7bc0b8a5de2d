"""The child process that `choice.ask_child` starts. Its last line on standard error says why it failed."""

import gc
import json
import pickle
import sys
from pathlib import Path

import torch

from endpoint.runners.cuda.tuning.choice import KernelNeeds, KernelSettings
from endpoint.runners.cuda.tuning.comparison import summary
from endpoint.runners.cuda.tuning.tilings import choose_tilings
from endpoint.runners.cuda.tuning.timing import Stopwatch, choose_methods


def answer(needs: KernelNeeds) -> KernelSettings:
    torch.manual_seed(0)
    narrow, wide = choose_tilings(needs)
    stopwatch = Stopwatch(needs.device)
    return KernelSettings(narrow, wide, [choose_methods(needs, shape, stopwatch) for shape in needs.shapes])


def main(asked: str, answered: str) -> None:
    needs: KernelNeeds = pickle.loads(Path(asked).read_bytes())
    if needs.device.type == "cuda":
        torch.cuda.set_device(needs.device)
    # torch may collect garbage before each capture, and there are hundreds.
    gc.freeze()
    try:
        with torch.inference_mode():
            Path(answered).write_text(json.dumps(answer(needs)))
    except Exception as error:
        sys.exit(summary(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
