"""The pool against an uncached forward pass, and the engine against `generate`, on tiny random models."""

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from endpoint import EndpointHandler, SetupError
from endpoint.engine.prefixes import PrefixTree, Sequence
from endpoint.layers.batch import Segment
from endpoint.model.compat import OLD_STACK
from tests import tiny
from tests.calls import greedy_ids, plain_greedy
from tests.runners.built import runner_of
from tests.runners.shapes import HYBRIDS

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
WINDOWED = tiny.SHAPE | {"sliding_window": 4, "head_dim": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 24,
}
POOLED = {
    "llama": tiny.SHAPE,
    "qwen2": tiny.SHAPE,
    "qwen3": tiny.SHAPE | {"head_dim": 16},
    "mistral": WINDOWED,
    "mixtral": tiny.SHAPE | EXPERTS,
    "gemma": tiny.SHAPE | {"head_dim": 16},
    "phi": tiny.SHAPE,
    "phi3": tiny.SHAPE,
    "starcoder2": tiny.SHAPE | {"sliding_window": 4},
    "gpt_neox": SMALL | {"intermediate_size": 128},
    "codegen": SMALL | {"rotary_dim": 8},
    "opt": SMALL | {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.2},
    "bloom": SMALL,
    "falcon": SMALL,
    "deepseek_v3": tiny.SHAPE | LATENT | {"num_key_value_heads": 4},
}
POOLED |= {"gpt2": SMALL, "gemma2": WINDOWED, "gemma3_text": WINDOWED}
# Under transformers 4 it keeps tuples.
POOLED_ON_NEW_STACK = {"gpt_bigcode": SMALL}
UNPOOLED = {"rwkv": {"hidden_size": 32, "num_hidden_layers": 2}}
if OLD_STACK:
    UNPOOLED["mamba"] = HYBRIDS["mamba"]
(UNPOOLED if OLD_STACK else POOLED).update(POOLED_ON_NEW_STACK)
if "gpt_oss" in CONFIG_MAPPING:
    POOLED["gpt_oss"] = WINDOWED | EXPERTS
if "gemma4_text" in CONFIG_MAPPING:
    # Its last layers read the keys of earlier ones, and its full layers have wider heads.
    POOLED["gemma4_text"] = WINDOWED | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 384,
        "hidden_size_per_layer_input": 8,
    }

OWN_ATTENTION = {"bloom", "deepseek_v3", *(["opt", "codegen", "falcon"] if OLD_STACK else [])}
PROMPTS = ["hello", "the quick brown fox jumps over the lazy dog 0 1 0 1", "red green blue"]


@pytest.mark.parametrize(
    ("model_type", "native"),
    [
        *((name, "auto") for name in POOLED),
        # Attention in torch, with a window, a soft cap, sinks and shared keys.
        *(
            (name, "off")
            for name in ("llama", "mistral", "gemma2", "gpt_oss", "gemma4_text")
            if name in POOLED
        ),
    ],
)
def test_pooled_logits_equal_an_uncached_forward(model_type, native, tmp_path):
    model = tiny.make_model(model_type, shape=POOLED[model_type])
    if model_type == "gemma2":
        # torch's fused attention leaves the soft cap out.
        model.config._attn_implementation = "eager"
    with (
        EndpointHandler(tiny.save(tmp_path, model), device="cpu", prefill_chunk=8, native=native) as handler,
        torch.inference_mode(),
    ):
        assert handler.info()["engine"] == "batching", handler.info()
        kernel = "the model's own" if model_type in OWN_ATTENTION else "c" if native == "auto" else "torch"
        assert handler.info()["attention"].startswith(kernel)
        runner, tree = runner_of(handler), PrefixTree(200)
        rows = [Sequence("", list(range(10, 13))), Sequence("", list(range(40, 57)))]
        for step, counts in enumerate([(0, 0), (1, 4), (3, 1), (1, 1, 1), (2, 1, 4), (1, 1, 1)]):
            if step == 3:
                rows.append(Sequence("", rows[1].tokens[:9]))
            for row, count in zip(rows, counts, strict=True):
                row.tokens += [100 + 7 * step + len(row.tokens) + extra for extra in range(count)]
                tree.reuse(row)
                tree.allocate(row)
            segments = [
                Segment(row.tokens, row.slots, row.cached, len(row.tokens) - row.cached, 1, "base")
                for row in rows
            ]
            for row, segment, logits in zip(rows, segments, runner.run(segments), strict=True):
                tree.commit(row, segment.count)
                plain = model(torch.tensor([row.tokens]), use_cache=False).logits[0, -1]
                torch.testing.assert_close(logits, plain, atol=2e-4, rtol=1e-4)
        assert rows[2].slots[:9] == rows[1].slots[:9]
        # For some model types transformers picks a tokenizer class with its own splitting rules.
        tokenizer = AutoTokenizer.from_pretrained(tmp_path)
        assert greedy_ids(handler, PROMPTS) == [plain_greedy(model, p, tokenizer=tokenizer) for p in PROMPTS]


@pytest.mark.parametrize("model_type", UNPOOLED)
def test_other_models_fall_back_to_generate(model_type, tmp_path):
    model = tiny.make_model(model_type, shape=UNPOOLED[model_type])
    folder = tiny.save(tmp_path, model)
    with EndpointHandler(folder, device="cpu") as handler:
        assert handler.info()["engine"] == "generate"
        assert handler.info()["engine_reason"]
        assert greedy_ids(handler, PROMPTS) == [plain_greedy(model, prompt) for prompt in PROMPTS]
        replies = handler({"inputs": "hi", "grammar": 'root ::= "car" | "bus"', "alignment": "exact", "n": 2})
        assert all(reply["valid"] and reply["alignment"]["exact"] for reply in replies)
    with pytest.raises(SetupError, match="cannot be batched"):
        EndpointHandler(folder, device="cpu", engine="batching")


def test_a_state_outside_the_cache_does_not_pass_for_rounding(tmp_path):
    shape = tiny.SHAPE | {"num_hidden_layers": 3, "lru_width": 64, "attention_window_size": 16}
    folder = tiny.save(tmp_path, tiny.make_model("recurrent_gemma", shape=shape))
    with EndpointHandler(folder, device="cpu", dtype="bfloat16") as handler:
        assert handler.info()["engine"] == "generate"


def test_an_encoder_decoder_falls_back(tmp_path):
    shape = {
        "d_model": 32,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 2,
        "d_kv": 16,
        "initializer_factor": 3.0,
    }
    config = AutoConfig.for_model(
        "t5", vocab_size=384, eos_token_id=2, pad_token_id=0, decoder_start_token_id=0, **shape
    )
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(config).eval()
    ids = tiny.make_tokenizer()("hello world", return_tensors="pt").input_ids
    with EndpointHandler(tiny.save(tmp_path, model), device="cpu") as handler:
        assert greedy_ids(handler, ["hello world"]) == [
            model.generate(ids, max_new_tokens=12)[0, 1:].tolist()
        ]


def test_long_rope_is_batched_only_within_its_original_length(tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny.make_model("phi3", rope_scaling=rope, original_max_position_embeddings=64)
    folder = tiny.save(tmp_path, model)
    with EndpointHandler(folder) as handler:
        assert (handler.info()["engine"], handler.info()["max_total_tokens"]) == ("batching", 64)
    with EndpointHandler(folder, max_total_tokens=512) as handler:
        assert (handler.info()["engine"], handler.info()["max_total_tokens"]) == ("generate", 512)
