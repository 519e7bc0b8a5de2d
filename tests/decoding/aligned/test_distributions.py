"""The aligned samplers against distributions that can be enumerated."""

import itertools
import math
from collections import Counter

import pytest

from endpoint.decoding.aligned.store import TrieStore
from endpoint.decoding.aligned.trie import Trie
from endpoint.decoding.decode import decode
from endpoint.decoding.protocol import TimeUp
from endpoint.events import Finished, Started, collect
from endpoint.request import Sampling
from tests.toy import END, SAMPLERS, Toy, distance, fit, texts


def strings(alphabet, lengths):
    return {"".join(letters) for length in lengths for letters in itertools.product(alphabet, repeat=length)}


def balanced(text):
    while "()" in text:
        text = text.replace("()", "")
    return not text


LETTERS = "abcdefghijklmnopqrstuvwx"
# Pieces, grammar, and the language as worked out without the grammar engine.
CASES = {
    "uneven lengths": (
        ["0", "1"],
        'root ::= "0" | "1" [01] [01] [01]',
        {"0"} | {"1" + s for s in strings("01", [3])},
    ),
    "several tokenizations": (
        ["c", "a", "r", "t", "b", "u", "s", "ca", "car", "ar", "art", "us"],
        {"type": "choice", "value": ["car", "cart", "bus"]},
        {"car", "cart", "bus"},
    ),
    "recursive": (
        ["(", ")", "()", "))"],
        'root ::= ("(" root ")")*',
        {text for text in strings("()", range(0, 11, 2)) if balanced(text)},
    ),
    "more tokens than a node lists": (
        list(LETTERS),
        'root ::= [a-v] "a"?',
        {c + a for c in LETTERS[:22] for a in ("", "a")},
    ),
}
BUDGET, DRAWS = 6, 2000
BITS = "root ::= [01] [01] [01]"


@pytest.fixture(
    params=[(name, sampler) for sampler in SAMPLERS for name in CASES],
    ids="-".join,
    scope="module",
)
def case(request):
    name, sampler = request.param
    pieces, grammar, language = CASES[name]
    toy = Toy(pieces, sampler=sampler)
    return toy, grammar, toy.truth(language, BUDGET)


@pytest.fixture(params=SAMPLERS, scope="module")
def bits(request):
    return Toy(["0", "1", "00", "01", "10", "11", "x"], sampler=request.param)


def test_exact_fits_the_truth_and_mask_does_not(case):
    toy, grammar, truth = case
    reply = toy.sample(grammar, "exact", DRAWS, max_new_tokens=BUDGET)
    assert all(sample.finished.alignment.exact for sample in reply.samples)
    assert fit(texts(reply), truth) > 0.001
    masked = toy.sample(grammar, "mask", DRAWS, max_new_tokens=BUDGET)
    assert fit([text for text in texts(masked) if text in truth], truth) < 1e-6


def test_exact_is_exact_from_its_first_samples(case):
    """With a fresh trie attempts overlap, and short ones finish first."""
    toy, grammar, truth = case
    replies = (toy.sample(grammar, "exact", 2, max_new_tokens=BUDGET, seed=seed) for seed in range(300))
    assert fit([text for reply in replies for text in texts(reply)], truth) > 0.001


def test_asap_converges(case):
    toy, grammar, truth = case
    drawn = texts(toy.sample(grammar, "asap", 500 + DRAWS, max_new_tokens=BUDGET))
    assert distance(drawn[500:], truth) < 0.06


@pytest.mark.parametrize("width", [1, 16])
def test_smc_converges(case, width):
    toy, grammar, truth = case
    reply = toy.sample(grammar, "smc", DRAWS, max_new_tokens=BUDGET, particles=4000, width=width)
    assert distance(texts(reply), truth) < 0.1
    assert not any(sample.finished.alignment.exact for sample in reply.samples)


@pytest.mark.parametrize("alignment", ["asap", "exact", "smc"])
@pytest.mark.parametrize("n", [1, 200])
def test_the_bounds_hold_the_true_probability(case, alignment, n):
    toy, grammar, truth = case
    for sample in toy.sample(grammar, alignment, n, max_new_tokens=BUDGET).samples:
        low, high = sample.finished.alignment.valid_probability
        assert low * (1 - 1e-5) <= sum(truth.values()) <= high * (1 + 1e-5)


def test_the_bounds_meet_once_everything_is_known(bits):
    low, high = bits.sample(BITS, "exact", 3000).samples[-1].finished.alignment.valid_probability
    assert low == pytest.approx(high, rel=0.01)


def test_temperature_and_top_k_come_before_the_mask(bits):
    reply = bits.sample(BITS, "exact", DRAWS, sampling=Sampling(do_sample=True, temperature=0.7, top_k=6))
    assert fit(texts(reply), bits.truth(strings("01", [3]), 8, temperature=0.7, top_k=6)) > 0.001


@pytest.mark.parametrize("ceiling", [0, 1000, 4000])
def test_exact_stays_exact_when_the_trie_is_full(ceiling):
    toy, store = Toy(["0", "1"]), TrieStore(ceiling)
    with store.use(None) as trie:
        reply = toy.sample("root ::= [01] [01]? [01]?", "exact", 1000, trie)
        assert store.size <= ceiling
    assert store.size == 0
    assert all(sample.finished.alignment.exact for sample in reply.samples)
    assert fit(texts(reply), toy.truth(strings("01", [1, 2, 3]), 8)) > 0.001


def test_requests_that_share_a_trie_stay_exact(bits):
    """Their steps interleave, and some are dropped half way."""
    drawn = []
    for seed in range(60):
        trie, events = Trie(), [Started(prompt_tokens=1, seed=0)]
        others = [
            decode(bits.task(BITS, name, 20, seed=-seed), trie, [].append)
            for name in ("asap", "smc", "exact")
        ]
        decoders = {decoder: next(decoder) for decoder in others}
        ours = decode(bits.task(BITS, "exact", 10, seed=seed), trie, events.append)
        decoders[ours] = next(ours)
        for step in itertools.count():
            if step == 2:
                others[seed % 3].close()
            # As in an engine, all are answered before any goes on, so the trie changes under an answer.
            bits.answer([question for questions in decoders.values() for question in questions])
            for decoder in list(decoders):
                try:
                    decoders[decoder] = next(decoder)
                except StopIteration:
                    del decoders[decoder]
            if ours not in decoders:
                break
        drawn += texts(collect(events)[0])
    assert fit(drawn, bits.truth(strings("01", [3]), 8)) > 0.001


def test_a_known_trie_needs_no_forward_pass():
    toy, trie = Toy(["0", "1"]), Trie()
    toy.sample(BITS, "exact", 2000, trie)
    before = toy.calls
    for alignment in ("exact", "asap"):
        assert len(toy.sample(BITS, alignment, 100, trie).samples) == 100
    assert toy.calls == before


@pytest.mark.parametrize("alignment", ["asap", "exact", "smc"])
def test_logprob_is_the_models_own_with_the_end_token(bits, alignment):
    reply = bits.sample(BITS, alignment, 40, sampling=Sampling(do_sample=True, temperature=2), logprobs=2)
    for sample in reply.samples:
        path = tuple(event.token.id for event in sample.tokens)
        assert path[-1] == END
        expected = sum(math.log(bits.odds(path[:place])[token]) for place, token in enumerate(path))
        assert sample.finished.logprob == pytest.approx(expected, abs=1e-4)
        assert [event.top[0].id for event in sample.tokens] == [
            bits.odds(path[:i]).argmax() for i in range(len(path))
        ]


def test_when_attempts_run_out_the_rest_are_marked_approximate(bits):
    reply = bits.sample(BITS, "exact", 200, max_attempts=100)
    found = [(sample.finished.alignment.method, sample.finished.alignment.exact) for sample in reply.samples]
    exact = found.count(("exact", True))
    assert 0 < exact < 100
    assert found == [("exact", True)] * exact + [("smc", False)] * (200 - exact)
    assert all(sample.finished.valid for sample in reply.samples)
    assert "max_attempts" in reply.ended.warnings[0]


@pytest.mark.parametrize("alignment", ["asap", "exact", "smc"])
def test_truncation_that_leaves_no_valid_text_still_answers(bits, alignment):
    assert not bits.truth({"xxx"}, 8, top_k=1)
    reply = bits.sample('root ::= "xxx"', alignment, 3, sampling=Sampling(do_sample=True, top_k=1))
    assert texts(reply) == ["xxx"] * 3
    assert not any(sample.finished.alignment.exact for sample in reply.samples)


@pytest.mark.parametrize("alignment", ["mask", "asap", "exact", "smc"])
def test_a_text_over_the_token_limit_is_not_valid(bits, alignment):
    for sample in bits.sample('root ::= "x"{9}', alignment, 2, max_new_tokens=4).samples:
        assert (sample.finished.finish_reason, sample.finished.valid) == ("length", False)
        assert alignment == "mask" or not sample.finished.alignment.exact


@pytest.mark.parametrize("alignment", ["mask", "asap", "exact", "smc"])
def test_the_deadline_ends_every_sample_once(bits, alignment):
    events = [Started(prompt_tokens=1, seed=0)]
    decoder = decode(
        bits.task("root ::= [01]{6}", alignment, 50), None if alignment == "mask" else Trie(), events.append
    )
    bits.drive(decoder, steps=2)
    with pytest.raises(StopIteration):
        decoder.throw(TimeUp())
    finished = [sample.finished for sample in collect(events)[0].samples]
    assert [(f.index, f.finish_reason, f.valid) for f in finished] == [(i, "time", False) for i in range(50)]


@pytest.mark.parametrize("alignment", ["mask", "asap", "exact", "smc"])
@pytest.mark.parametrize("width", [1, 16])
def test_distinct_returns_texts_not_token_paths(bits, alignment, width):
    reply = bits.sample("root ::= [01] [01] [01]?", alignment, 20, distinct=True, width=width)
    assert sorted(texts(reply)) == sorted(strings("01", [2, 3]))
    assert reply.ended.exhausted
    assert not any(sample.finished.alignment.exact for sample in reply.samples[1:])
    some = bits.sample(BITS, alignment, 7, distinct=True, width=width)
    assert len(set(texts(some))) == 7
    assert not some.ended.exhausted


def test_distinct_keeps_the_bounds_true(bits):
    valid = sum(bits.truth(strings("01", [3]), 8).values())
    for sample in bits.sample(BITS, "exact", 8, distinct=True).samples:
        low, high = sample.finished.alignment.valid_probability
        assert low * (1 - 1e-5) <= valid <= high * (1 + 1e-5)


def test_the_store_evicts_the_least_recently_used_trie(bits):
    store, tries = TrieStore(30_000), {}
    for name in "abcdefa":
        with store.use({"prompt": name}) as trie:
            assert trie is not tries.get(name)
            tries[name] = trie
            bits.sample(BITS, "exact", 20, trie)
        assert 0 < store.size <= 30_000
    with store.use({"prompt": "a"}) as trie:
        assert trie is tries["a"]
        store.reset()
    assert (len(store), store.size) == (0, 0)


@pytest.mark.parametrize("stop", [(";",), (";;",), ("b;", ";a")])
@pytest.mark.parametrize("alignment", ["asap", "exact", "smc"])
def test_a_stop_string_after_a_valid_text_is_an_ending(alignment, stop):
    toy, language, truth = Toy(["a", "b", ";", "a;", ";a", ";;", "ab"]), {"a", "ab", "b"}, Counter()

    def free(path, text, probability):
        for token, chance in enumerate(toy.odds(path) * probability):
            longer = text if token == END else text + toy.pieces[token]
            cuts = [(longer.find(s) + len(s), longer.find(s)) for s in stop if s in longer]
            if token == END or cuts:
                if (reply := longer[: min(cuts)[1]] if cuts else longer) in language:
                    truth[reply] += chance
            elif len(path) < 3:
                free((*path, token), longer, chance)

    free((), "", 1.0)
    reply = toy.sample('root ::= "a" | "ab" | "b"', alignment, DRAWS, stop=stop, max_new_tokens=4)
    assert distance(texts(reply), truth) < 0.06
    low, high = reply.samples[-1].finished.alignment.valid_probability
    assert low * (1 - 1e-5) <= truth.total() <= high * (1 + 1e-5)
    assert alignment != "exact" or fit(texts(reply), truth) > 0.001


def test_the_fallback_delivers_as_it_goes(bits):
    events = []
    bits.drive(
        decode(bits.task("root ::= [01]{6}", "exact", 1000, max_attempts=1), Trie(), events.append), 40
    )
    assert 32 <= sum(isinstance(event, Finished) and event.valid for event in events) < 1000


def test_a_sample_that_never_started_is_not_valid(bits):
    events = []
    next(decoder := decode(bits.task("root ::= [01]*", "exact", 1), Trie(), events.append))
    with pytest.raises(StopIteration):
        decoder.throw(TimeUp())
    assert (events[0].finish_reason, events[0].valid) == ("time", False)
