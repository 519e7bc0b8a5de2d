"""Warning that the odds of the choices rest on where the model stops, and not on what it answers.

A model that would write "Yes, it is" hardly ever ends its reply after "Yes". The few replies that do end
after a choice may then favour "No".
"""

import json
import math
from collections.abc import Sequence

import numpy as np

from endpoint.probabilities.search import Shares

# Replies rarer than this are no habit of the model's, and any prompt has some.
_HABIT = 0.05
# A small model that only adds a full stop to its label usually moves the odds by less than this.
_LARGE_SHIFT = 0.2


class RunOns:
    """For each choice, the probability of the replies that spell it out and then leave the grammar."""

    def __init__(self, choices: int) -> None:
        self._probabilities = np.zeros(choices)

    def add(self, choice: int, logprob: float, allowed_logprobs: Sequence[float]) -> None:
        """Counts one tokenization of a choice, given the log-probabilities of what may follow it."""
        allowed = sum(map(math.exp, allowed_logprobs))
        self._probabilities[choice] += math.exp(logprob) * max(0.0, 1 - allowed)

    def warnings(self, names: Sequence[str], shares: Shares, total: float) -> list[str]:
        """A warning if these replies would move the odds far. `total` is the probability behind `shares`."""
        if self._probabilities.sum() < _HABIT:
            return []
        begun = shares * total + self._probabilities
        shifted = begun / begun.sum()
        # This is the total variation, so a shift that is spread over many choices counts too.
        if np.abs(shifted - shares).sum() / 2 < _LARGE_SHIFT:
            return []
        gainer = int((shifted - shares).argmax())
        name = json.dumps(names[gainer], ensure_ascii=False)
        return [
            "probabilities: the odds count only replies that end after the choice, but the model often "
            f"goes on. With those replies counted, {name} would have {shifted[gainer]:.2f} and not "
            f'{shares[gainer]:.2f}. Ask for the label alone, or give stop strings such as "," and "."'
        ]
