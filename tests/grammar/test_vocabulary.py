import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from endpoint.errors import RequestError
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.spelling import takes
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request.constraint import Constraint
from endpoint.settings import Settings
from tests import tiny
from tests.conftest import REAL_MODEL
from tests.masks import VOCABULARY, passes

TEXT = "hello é🦜很\n\tworld"
SPACE = "\u2581"


def grammar_for(vocabulary, source, kind="ebnf"):
    return GrammarCache(vocabulary, Settings()).get(Constraint(kind, source))


def spelled(vocabulary, tokenizer, text):
    return b"".join(vocabulary.pieces[token] for token in tokenizer.encode(text, add_special_tokens=False))


def sentence_piece(byte_fallback=True):
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256) if byte_fallback)]
    names += [SPACE, *"ahelowrdé", f"{SPACE}h", f"{SPACE}w"]
    vocab = {name: token for token, name in enumerate(names)}
    merges = [(SPACE, "h"), (SPACE, "w")]
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=byte_fallback))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [
        decoders.Replace(SPACE, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    backend.decoder = decoders.Sequence(steps) if byte_fallback else decoders.Metaspace()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def test_byte_level_with_added_tokens():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "café au", AddedToken("<|reserved|>", special=True)])
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [2])
    text = f"{TEXT}<tool_call>café au<|im_start|>"
    assert spelled(vocabulary, tokenizer, text) == text.encode()
    assert vocabulary.special == {0, 1, 2, tokenizer.convert_tokens_to_ids("<|reserved|>")}
    assert not vocabulary.strips_leading_space
    assert passes(grammar_for(vocabulary, 'root ::= "<tool" "_call>"'), "<tool_call>", tokenizer)


def test_sentence_piece_with_byte_fallback():
    tokenizer = sentence_piece()
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [2])
    assert spelled(vocabulary, tokenizer, TEXT) == f" {TEXT}".encode()
    assert vocabulary.strips_leading_space
    assert passes(grammar_for(vocabulary, f'root ::= " {TEXT}"'), TEXT, tokenizer)
    twins = tokenizer.convert_tokens_to_ids(["<0x61>", "a"])
    assert grammar_for(vocabulary, 'root ::= "a"').matcher().allowed().nonzero()[0].tolist() == twins
    anything = grammar_for(vocabulary, "root ::= .*").matcher().allowed()
    assert anything[twins].all() and not anything[tokenizer.convert_tokens_to_ids("<0xFF>")]


def test_a_character_without_a_token_is_an_error():
    tokenizer = sentence_piece(byte_fallback=False)
    grammar = grammar_for(Vocabulary(tokenizer, len(tokenizer), [2]), 'root ::= "🦜"')
    assert grammar.accepts("🦜")
    with pytest.raises(RequestError, match="no token for"):
        grammar.matcher().allowed()


def test_word_piece():
    vocab = {"[UNK]": 0, "[SEP]": 1, "a": 2, "play": 3, "##ing": 4}
    backend = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    backend.decoder = decoders.WordPiece()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", sep_token="[SEP]")
    vocabulary = Vocabulary(tokenizer, 5, [1])
    assert vocabulary.pieces == [b"[UNK]", b"[SEP]", b" a", b" play", b"ing"]
    assert vocabulary.strips_leading_space


def test_a_tokenizer_written_in_python():
    tokenizer = ByT5Tokenizer()
    assert spelled(Vocabulary(tokenizer, len(tokenizer), [1]), tokenizer, TEXT) == TEXT.encode()


@pytest.mark.parametrize("spare", [-20, 0, 45])
def test_sizes_may_differ(spare):
    tokenizer = tiny.make_tokenizer()
    size = len(tokenizer) + spare
    vocabulary = Vocabulary(tokenizer, size, [2, size + 1])
    assert vocabulary.end_tokens == {2}
    assert vocabulary.drawable.tolist() == [token < len(tokenizer) for token in range(size)]
    anything = grammar_for(vocabulary, "root ::= .*").matcher().allowed()
    assert anything.shape == (size,) and not (anything & ~vocabulary.drawable).any()
    only = grammar_for(vocabulary, 'root ::= "A"').matcher().allowed()
    assert [vocabulary.pieces[token] for token in only.nonzero()[0]] == [b"A"]


def test_every_end_token_ends_and_none_is_text():
    tokenizer = tiny.make_tokenizer()
    newline, letter = tokenizer.encode("\n")[0], tokenizer.encode("A")[0]
    matcher = grammar_for(Vocabulary(tokenizer, len(tokenizer), [0, 2, newline]), "root ::= .+").matcher()
    assert not matcher.allowed()[[0, 1, 2, newline]].any()
    matcher.consume(letter)
    assert matcher.allowed()[[0, 1, 2, newline]].tolist() == [True, False, True, True]


@pytest.mark.real_model
def test_pieces_equal_a_real_tokenizers_decoding():
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [2])
    decoded = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(len(tokenizer))], False)
    assert [piece.decode(errors="replace") for piece in vocabulary.pieces] == decoded


def allowed_names(matcher, tokenizer):
    return set(tokenizer.convert_ids_to_tokens(matcher.allowed().nonzero()[0].tolist()))


def test_the_space_that_decoding_drops_is_not_part_of_the_text():
    tokenizer = sentence_piece(byte_fallback=False)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [2])
    grammar = grammar_for(vocabulary, '["hello world"]', "choice")
    assert allowed_names(grammar.matcher(), tokenizer) == {"h"}
    matcher = grammar.matcher(drop_leading_space=True)
    assert allowed_names(matcher, tokenizer) == {"h", SPACE, f"{SPACE}h"}
    assert not takes(matcher, tokenizer.convert_tokens_to_ids(f"{SPACE}w"))
    lone = matcher.copy()
    lone.consume(tokenizer.convert_tokens_to_ids(SPACE))
    assert allowed_names(lone, tokenizer) == {"h"}
    text = b""
    for token in tokenizer.encode("hello world", add_special_tokens=False):
        text += matcher.text_of(token)
        matcher.consume(token)
    assert text == b"hello world" and matcher.complete


def test_a_grammar_that_must_start_with_a_space_keeps_it():
    tokenizer = sentence_piece(byte_fallback=False)
    grammar = grammar_for(Vocabulary(tokenizer, len(tokenizer), [2]), 'root ::= " hello"')
    assert not grammar.drops_leading_space
    assert allowed_names(grammar.matcher(drop_leading_space=True), tokenizer) == {SPACE, f"{SPACE}h"}


@pytest.mark.parametrize(
    ("kind", "source", "text"),
    [
        ("ebnf", 'root ::= [a-z ]+ "<loc>" [a-z]+ "</loc>"', "to <loc>bergen</loc>"),
        ("ebnf", 'root ::= "<box" [0-9]+ ">"', "<box12>"),
        ("regex", r"<loc>\w+<\/loc>", "<loc>bergen</loc>"),
        ("choice", '["<loc>", "</loc>"]', "</loc>"),
        ("json", '{"enum": ["<loc>"]}', '"<loc>"'),
    ],
)
def test_a_grammar_may_name_a_special_token_that_a_fine_tune_added(kind, source, text):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<loc>", "</loc>", "<box12>"], special_tokens=True)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [2])
    grammar = grammar_for(vocabulary, source, kind)
    assert passes(grammar, text, tokenizer) and passes(grammar, text) and grammar.accepts(text)
    assert not passes(grammar_for(vocabulary, "root ::= .*"), text, tokenizer)


def test_turn_markers_stay_masked_though_a_grammar_names_them():
    tokenizer = tiny.make_tokenizer(
        "{% for m in messages %}{{ '<|' + m.role + '|>' }}<|im_start|>{% endfor %}"
    )
    tokenizer.add_tokens(["<|user|>"], special_tokens=True)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [2])
    names = ["<|user|>", *tiny.SPECIAL_TOKENS]
    matcher = grammar_for(vocabulary, json.dumps(names), "choice").matcher()
    assert allowed_names(matcher, tokenizer) == {"<"}


@pytest.mark.parametrize("text", [b"t", b" the quick", b"hello", b"\xff\xfe"])
def test_the_index_finds_what_a_scan_would(text):
    pieces = VOCABULARY.texts.items()
    scanned = [token for token, piece in pieces if piece.startswith(text) or text.startswith(piece)]
    assert sorted(VOCABULARY.index.agreeing_with(text)) == scanned
