import re

import pytest
import torch

from endpoint import AlignedLogitsProcessor, GrammarLogitsProcessor, RequestError
from tests import tiny
from tests.toy import END, Toy, distance


def generate(processor, prompts, rows=384, **options):
    tokenizer = tiny.make_tokenizer()
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    model = tiny.make_model(vocab_size=rows)
    output = model.generate(**inputs, logits_processor=[processor], max_new_tokens=20, **options)
    return tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("kind", [GrammarLogitsProcessor, AlignedLogitsProcessor])
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 4}, {"num_beams": 3}, {"rows": 500}, {"rows": 380}],
)
def test_generate_gives_valid_text_each_time_it_is_called(kind, options):
    processor = kind('root ::= ("car" | "bus") [0-9]{0,3} "é"', tiny.make_tokenizer())
    for prompts in (["~", "~ ~ ~"], ["~", "~ ~ ~"], ["~~~~"], ["~~~~~"]):
        for text in generate(processor, prompts, **options):
            assert re.fullmatch("(car|bus)[0-9]{0,3}é", text)


def test_prompt_lookup_may_go_back():
    processor = GrammarLogitsProcessor({"type": "regex", "value": "(ab){4}c"}, tiny.make_tokenizer())
    assert generate(processor, ["abababd ab"], prompt_lookup_num_tokens=3) == ["ababababc"]


def test_a_broken_grammar_is_refused_at_once():
    with pytest.raises(RequestError, match="line 1"):
        GrammarLogitsProcessor("root ::= (", tiny.make_tokenizer())


def test_the_aligned_processor_converges_where_the_mask_does_not():
    toy = Toy(["0", "1"])
    truth = toy.truth({"0", "100", "101", "110", "111"}, 8)
    torch.manual_seed(0)

    def sample(processor):
        processor.reset()
        path = ()
        while END not in path:
            scores = processor(torch.tensor([[1, *path]]), torch.tensor(toy.logits(path))[None])
            path += (int(torch.multinomial(scores.softmax(-1), 1)),)
        return toy.tokenizer.decode(path[:-1])

    found = {}
    for kind in (GrammarLogitsProcessor, AlignedLogitsProcessor):
        processor = kind('root ::= "0" | "1" [01] [01]', toy.tokenizer)
        found[kind] = distance([sample(processor) for _ in range(1000)], truth)
    assert found[AlignedLogitsProcessor] < 0.06
    assert found[GrammarLogitsProcessor] > 0.15
