"""From bytes back to tokens."""

import numpy as np

from endpoint.errors import RequestError
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.vocabulary import Mask, Vocabulary


def fewest_tokens(vocabulary: Vocabulary, data: bytes) -> tuple[int, ...] | None:
    ids = vocabulary.ids_by_piece
    best: dict[int, tuple[int, ...]] = {0: ()}
    for start in range(len(data)):
        if start not in best:
            continue
        for end in range(start + 1, len(data) + 1):
            if (tokens := ids.get(data[start:end])) is None:
                break
            if tokens and (end not in best or len(best[start]) + 1 < len(best[end])):
                # The last, because byte-fallback tokens come before the ordinary ones that they double.
                best[end] = (*best[start], tokens[-1])
    return best.get(len(data))


def takes(matcher: Matcher, token: int) -> bool:
    """Consumes `token` if the grammar allows it."""
    try:
        matcher.consume(token)
    except RequestError:
        return False
    return True


def agreeing_with(vocabulary: Vocabulary, prefix: bytes) -> Mask:
    """The tokens that spell the start of `prefix`, or all of it and more."""
    mask = np.zeros(vocabulary.size, np.bool_)
    mask[vocabulary.index.agreeing_with(prefix)] = True
    return mask
