"""Adapters as requests see them."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

from endpoint import EndpointHandler, RequestError
from endpoint.errors import GenerationError
from tests import lora, tiny
from tests.conftest import REAL_MODEL
from tests.model.adapters.test_single import needs_cpu_quantization

PROMPT = "the quick brown fox jumps over the lazy dog " * 3
TOKENS = 24


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """In half precision, as real checkpoints are, so that its layers get packed on a CPU."""
    return tiny.save(tmp_path_factory.mktemp("base"), tiny.make_model().to(torch.bfloat16))


def ask(handler, name, prompt=PROMPT):
    parameters = {"template": "raw", "temperature": 0, "max_new_tokens": TOKENS, "details": True}
    (reply,) = handler({"inputs": prompt, "parameters": parameters | {"adapter_id": name}})
    return [token["id"] for token in reply["details"]["tokens"]]


def greedy(model, tokenizer, prompt=PROMPT):
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
    return output[0, inputs.input_ids.shape[1] :].tolist()


def expected_tokens(base, adapters, **options):
    models = {name: lora.reference(base, path, **options) for name, path in adapters.items()}
    models["base"] = lora.load_base(base, **options)
    expected = {name: greedy(model, tiny.make_tokenizer()) for name, model in models.items()}
    assert len(set(map(tuple, expected.values()))) == len(models)
    return expected


def ask_together(handler, names):
    with ThreadPoolExecutor(len(names)) as threads:
        return list(threads.map(lambda name: ask(handler, name), names))


@pytest.mark.parametrize(
    ("quantization", "device", "native"),
    [
        ("none", "cpu", "on"),
        ("none", "cpu", "off"),
        pytest.param("4bit", "cpu", "auto", marks=needs_cpu_quantization),
        pytest.param("4bit", "cuda:0", "auto", marks=pytest.mark.gpu),
    ],
)
def test_adapters_share_batches_and_give_pefts_tokens(
    base, tmp_path, monkeypatch, quantization, device, native
):
    adapters = {
        "a": lora.save(tmp_path / "a", base, 1),
        "b": lora.save(tmp_path / "b", base, 2, r=2, modules_to_save=["lm_head"]),
    }
    options = {"quantization": quantization, "device": device}
    expected = expected_tokens(base, adapters, **options)
    names = ["a", "base", "b"] * 3
    with EndpointHandler(
        base, adapters=adapters, dtype="float32", compile="off", native=native, **options
    ) as handler:
        loaded, batches = handler.service.loaded, []
        applied = loaded.adapters.applied
        monkeypatch.setattr(
            loaded.adapters, "applied", lambda rows: batches.append(set(rows)) or applied(rows)
        )
        assert ask_together(handler, names) == [expected[name] for name in names]
        assert {"a", "b", "base"} in batches

        def fail(*_):
            raise RuntimeError("a failed step")

        hook = loaded.model.model.norm.register_forward_hook(fail)
        with pytest.raises(GenerationError):
            ask_together(handler, names)
        hook.remove()
        assert ask(handler, None) == expected["base"]
        assert ask_together(handler, names) == [expected[name] for name in names]

        with pytest.raises(RequestError, match=r"adapter_id.*a, b, base"):
            ask(handler, adapters["a"])


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(use_dora=True, target_modules="all-linear", task_type="CAUSAL_LM"),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM"),
    ],
    ids=lambda config: type(config).__name__,
)
def test_adapters_that_cannot_mix_take_turns(base, tmp_path, config):
    expected = expected_tokens(base, {"default": lora.save(tmp_path, base, strength=0.3, config=config)})
    names = ["default", "base"] * 2
    with EndpointHandler(tmp_path, device="cpu", compile="off") as handler:
        assert ask_together(handler, names) == [expected[name] for name in names]


@needs_cpu_quantization
@pytest.mark.parametrize("quantization", ["4bit", "8bit"])
def test_dora_reads_quantized_weights_rightly(tiny_folder, tmp_path, quantization):
    """Against the dequantized base, since on some processors plain peft misreads them too."""
    adapter, ids = lora.save(tmp_path, tiny_folder, use_dora=True), torch.arange(10, 40)[None]
    plain = peft.PeftModel.from_pretrained(lora.dequantized(tiny_folder, quantization), adapter).eval()
    with EndpointHandler(adapter, device="cpu", quantization=quantization) as handler, torch.no_grad():
        found, expected = handler.service.loaded.model(ids).logits, plain(ids).logits
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (True, {"target_modules": ["q_proj"], "trainable_token_indices": list(range(3, 380))}),
        (False, {"target_modules": ["lm_head"], "use_dora": True, "modules_to_save": ["mlp"]}),
    ],
    ids=["trainable tokens", "copied modules"],
)
def test_packing_leaves_what_peft_wraps_alone(tmp_path, tied, options):
    base = tiny.save(tmp_path / "base", tiny.make_model(tie_word_embeddings=tied))
    adapters = {"a": lora.save(tmp_path / "a", base, **options)}
    expected = expected_tokens(base, adapters)
    with EndpointHandler(base, adapters=adapters, device="cpu") as handler:
        assert {name: ask(handler, name) for name in expected} == expected


@pytest.mark.real_model
def test_a_real_model_answers_with_its_adapter(tmp_path):
    trained = lora.train(lora.load_base(REAL_MODEL), strength=0.15)
    trained.save_pretrained(str(tmp_path))
    with EndpointHandler(tmp_path, device="cpu", compile="off") as handler:
        expected = greedy(trained, handler.service.loaded.tokenizer, "Once upon a time")
        assert ask(handler, None, "Once upon a time") == expected != ask(handler, "base", "Once upon a time")
        assert handler.info()["base_model"] == REAL_MODEL
