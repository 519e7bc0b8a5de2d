"""A slow mask delays its own request, and no stream of another."""

import queue
import threading
import time
from collections import Counter

import pytest

from endpoint import EndpointHandler, RequestError
from endpoint.dialects.handler import parse
from endpoint.engine import batching
from endpoint.engine.device import choice
from endpoint.events import Ended, Failed, Finished, Token, collect
from endpoint.grammar.matcher import Matcher
from endpoint.settings import Settings
from tests.calls import settled

SLOW = {
    "inputs": "abab",
    "grammar": 'root ::= ([a-z] "~~")+',
    "alignment": "mask",
    "temperature": 1,
    "seed": 0,
}
SLOW |= {"max_new_tokens": 12}
STREAM = {"inputs": "b", "min_new_tokens": 40, "max_new_tokens": 40}


@pytest.fixture(scope="module", params=["host", "device"])
def handler(request, tiny_folder):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "device":
            patch.setattr(batching, "choose_sampler", lambda *given: choice.choose_sampler(*given[:2], "on"))
        handler = EndpointHandler(tiny_folder, device="cpu")
    with handler:
        yield handler


def requests(*payloads):
    return [parse(payload, Settings()).requests[0] for payload in payloads]


class Stuck:
    """Runs the payloads beside a stream. One of their masks does not end until `release`."""

    def __init__(self, handler, monkeypatch, payloads, at, error=None):
        allowed, consume = Matcher.allowed_bits, Matcher.consume
        self.events, self.trespasses, self._inbox = [], 0, queue.SimpleQueue()
        self._masks, self._gate, self._is_stuck = 0, threading.Event(), False

        def mask(matcher):
            self._masks += 1
            self.trespasses += self._is_stuck
            if self._masks == at:
                self._is_stuck = True
                assert self._gate.wait(30)
                self._is_stuck = False
                if error:
                    raise error
            return allowed(matcher)

        def watched(matcher, token):
            # A real lexer would be locked, and this call would keep the interpreter while it waited.
            self.trespasses += self._is_stuck
            consume(matcher, token)

        monkeypatch.setattr(Matcher, "allowed_bits", mask)
        monkeypatch.setattr(Matcher, "consume", watched)
        self.cancel = handler.service.start(requests(*payloads, STREAM), self._inbox.put)
        assert (self.next_ending().item, self._is_stuck) == (len(payloads), True)

    def next_ending(self):
        while True:
            self.events.append(self._inbox.get(timeout=20))
            if isinstance(self.events[-1], Ended | Failed):
                return self.events[-1]

    def release(self):
        self._gate.set()
        return self.next_ending()


def texts(replies):
    return [[sample.finished.generated_text for sample in reply.samples] for reply in replies]


@pytest.mark.parametrize("at", [1, 2, 5])
@pytest.mark.parametrize(
    "options", [{}, {"n": 3}, {"n": 3, "distinct": True}, {"alignment": "asap"}], ids=str
)
def test_a_stream_ends_while_a_mask_is_stuck_and_no_sample_changes(handler, monkeypatch, options, at):
    payloads = [SLOW | options, SLOW | {"seed": 1}]
    expected = texts(handler.service.run(requests(*payloads, STREAM)))
    stuck = Stuck(handler, monkeypatch, payloads, at)
    stuck.release()
    stuck.next_ending()
    assert (texts(collect(stuck.events)), stuck.trespasses) == (expected, 0)
    settled(handler)


def test_a_late_masks_error_is_its_own_requests(handler, monkeypatch):
    error = RequestError("grammar", "is too complex")
    assert Stuck(handler, monkeypatch, [SLOW], 3, error).release().error is error
    settled(handler)


def test_a_request_is_cancelled_while_its_mask_is_stuck(handler, monkeypatch):
    stuck = Stuck(handler, monkeypatch, [SLOW], 3)
    stuck.cancel()
    assert isinstance(stuck.next_ending(), Failed)
    settled(handler)
    stuck._gate.set()
    assert handler(SLOW)[0]["finish_reason"] in ("length", "eos_token")


def test_a_deadline_waits_for_the_mask(handler, monkeypatch):
    stuck = Stuck(handler, monkeypatch, [SLOW | {"max_time": 1}], 1)
    time.sleep(1)
    assert isinstance(stuck.release(), Ended)
    assert (stuck.events[-2].finish_reason, stuck.trespasses) == ("time", 0)


def test_a_request_whose_masks_are_all_slow_sits_out_while_others_run(handler, monkeypatch):
    allowed = Matcher.allowed_bits
    monkeypatch.setattr(Matcher, "allowed_bits", lambda matcher: time.sleep(0.3) or allowed(matcher))
    tokens = Counter()
    for event in handler.service.stream(
        requests(SLOW | {"max_new_tokens": 40, "min_new_tokens": 40}, STREAM)
    ):
        if isinstance(event, Finished):
            break
        tokens[event.item] += isinstance(event, Token)
    assert tokens[1] == 40
    assert tokens[0] < 10
