"""How much of a token budget a thought must leave to a constrained answer."""

import json
from weakref import WeakKeyDictionary

from endpoint.decoding.closing import shortest_text
from endpoint.decoding.task import Task
from endpoint.grammar.grammar import Grammar
from endpoint.grammar.spelling import fewest_tokens
from endpoint.request.constraint import Constraint

# Half of a small budget goes to the answer, up to this many tokens. Of a large one it gets a quarter.
_USUAL_ANSWER = 64
_needs: WeakKeyDictionary[Grammar, int] = WeakKeyDictionary()


def default_budget(task: Task, constraint: Constraint | None) -> int:
    """The tokens that a thought and its markers may take. The task has a grammar."""
    assert task.grammar is not None
    if task.grammar not in _needs:
        _needs[task.grammar] = _tokens_needed(task, constraint)
    total = task.max_new_tokens
    answer = max(total // 4, min(total // 2, _USUAL_ANSWER), _needs[task.grammar])
    return total - answer


def _tokens_needed(task: Task, constraint: Constraint | None) -> int:
    """Half as much again as the longest choice or the shortest text, since a model writes more than that."""
    if constraint is not None and constraint.kind == "choice":
        longest = max(json.loads(constraint.source), key=lambda choice: len(choice.encode()))
        tokens = fewest_tokens(task.vocabulary, longest.encode())
    else:
        tokens = shortest_text(task)
    return len(tokens or ()) * 3 // 2 + 4
