"""Hugging Face's two hosts of a `handler.py`, and what the libraries in their images can load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from endpoint.model.adapters.saved import used_options
from endpoint.model.llava import is_original_llava


@dataclass(frozen=True)
class Host:
    name: str
    transformers: str
    peft: str
    # The types of model that generate text.
    model_types: frozenset[str]
    adapter_types: frozenset[str]
    lora_options: frozenset[str]

    def obstacle(
        self, config: Mapping[str, Any], adapters: Sequence[Mapping[str, Any]], trust_remote_code: bool
    ) -> str | None:
        """Why it cannot load a model with this config.json and these adapter_config.json files."""
        model_types = ["llama" if is_original_llava(config) else config.get("model_type")]
        text_type = (config.get("text_config") or {}).get("model_type") or ""
        # A text half with a type of its own is a model in its own right, which may be newer than the whole.
        if text_type in HF_SERVE.model_types and not text_type.endswith("_text"):
            model_types.append(text_type)
        runs_own_code = has_own_code(config) and trust_remote_code
        for model_type in model_types:
            if model_type and model_type not in self.model_types and not runs_own_code:
                return f"its transformers {self.transformers} does not know {model_type} models"
        for adapter in adapters:
            kind = adapter.get("peft_type")
            if kind and kind not in self.adapter_types:
                return f"its peft {self.peft} does not know {kind} adapters"
            if kind == "LORA" and (unknown := used_options(adapter) - self.lora_options):
                return f"its peft {self.peft} does not know the adapter's {min(unknown)}"
        return None


def has_own_code(config: Mapping[str, Any]) -> bool:
    return "AutoConfig" in (config.get("auto_map") or {})


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# huggingface-inference-toolkit 0.5.6, which the platform's documentation names for custom handlers.
TOOLKIT = Host(
    name="the stock container",
    transformers="4.51.3",
    peft="0.15.1",
    model_types=_names(
        """
        aria aria_text aya_vision bamba bart bert bert-generation big_bird bigbird_pegasus biogpt blenderbot
        blenderbot-small blip blip-2 bloom camembert chameleon code_llama codegen cohere cohere2 cpmant ctrl
        data2vec-text dbrx deepseek_v3 diffllama electra emu3 encoder-decoder ernie falcon falcon_mamba fsmt
        fuyu gemma gemma2 gemma3 gemma3_text git glm glm4 got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox
        gpt_neox_japanese gptj gptsan-japanese granite granitemoe granitemoeshared helium idefics idefics2
        idefics3 instructblip jamba jetmoe kosmos-2 led llama llama4 llama4_text llava llava_next
        llava_onevision longt5 m2m_100 mamba mamba2 marian mbart mega megatron-bert mistral mistral3 mixtral
        mllama moshi mpt mt5 musicgen musicgen_melody mvp nemotron nllb-moe olmo olmo2 olmoe open-llama
        openai-gpt opt paligemma pegasus pegasus_x persimmon phi phi3 phi4_multimodal phimoe pix2struct
        pixtral plbart prophetnet qdqbert qwen2 qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_moe
        recurrent_gemma reformer rembert roberta roberta-prelayernorm roc_bert roformer rwkv seamless_m4t
        seamless_m4t_v2 shieldgemma2 smolvlm speech_to_text_2 stablelm starcoder2 switch_transformers t5
        transfo-xl trocr udop umt5 vipllava vision-encoder-decoder whisper xglm xlm xlm-prophetnet
        xlm-roberta xlm-roberta-xl xlnet xmod zamba zamba2
        """
    ),
    adapter_types=_names(
        """
        ADALORA ADAPTION_PROMPT BOFT BONE CPT FOURIERFT HRA IA3 LN_TUNING LOHA LOKR LORA
        MULTITASK_PROMPT_TUNING OFT POLY PREFIX_TUNING PROMPT_TUNING P_TUNING TRAINABLE_TOKENS VBLORA VERA
        XLORA
        """
    ),
    lora_options=_names(
        """
        alpha_pattern auto_mapping base_model_name_or_path bias corda_config eva_config exclude_modules
        fan_in_fan_out inference_mode init_lora_weights layer_replication layers_pattern layers_to_transform
        loftq_config lora_alpha lora_bias lora_dropout megatron_config megatron_core modules_to_save
        peft_type r rank_pattern revision runtime_config target_modules task_type trainable_token_indices
        use_dora use_rslora
        """
    ),
)
_DROPPED_MODEL_TYPES = _names(
    "code_llama gptsan-japanese mega open-llama pixtral qdqbert speech_to_text_2 transfo-xl xlm-prophetnet"
)
# hf-serve 0.1.3, its announced replacement, with the versions that it locks.
HF_SERVE = Host(
    name="hf-serve",
    transformers="5.13.1",
    peft="0.19.1",
    model_types=(TOOLKIT.model_types - _DROPPED_MODEL_TYPES)
    | _names(
        """
        afmoe apertus arcee audioflamingo3 bitnet blt cohere2_moe cohere2_vision cosmos3_omni cwm
        deepseek_ocr2 deepseek_v2 deepseek_v32 deepseek_v4 deepseek_vl deepseek_vl_hybrid diffusion_gemma
        doge dots1 ernie4_5 ernie4_5_moe ernie4_5_vl_moe evolla exaone4 exaone4_5 exaone_moe falcon_h1
        fast_vlm flex_olmo florence2 gemma3n gemma3n_text gemma4 gemma4_assistant gemma4_text gemma4_unified
        gemma4_unified_assistant gemma4_unified_text glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe
        glm_moe_dsa glm_ocr glmasr glmga gpt_oss granite4_vision granite_speech granite_speech_plus
        granitemoehybrid hrm_text hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl hy_v3 hyperclovax
        instructblipvideo internvl jais2 janus kimi_k25 kosmos-2.5 laguna lfm2 lfm2_moe lfm2_vl lighton_ocr
        llava_next_video longcat_flash mellum mimo_v2_flash minicpm3 minicpmv4_6 minimax minimax_m2
        minimax_m3_vl minimax_m3_vl_text ministral ministral3 mistral4 modernbert-decoder musicflamingo
        nanochat nemotron_h olmo3 olmo_hybrid ovis2 paddleocr_vl perception_lm pi0 pp_chart2table
        pp_formulanet qianfan_ocr qwen2_5_omni_thinker qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text
        qwen3_asr qwen3_next qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe seed_oss smollm3 solar_open
        t5gemma t5gemma2 vaultgemma vibevoice_asr video_llama_3 video_llava voxtral voxtral_realtime xlstm
        youtu zaya
        """
    ),
    adapter_types=(TOOLKIT.adapter_types - _names("BONE"))
    | _names(
        """
        ADAMSS C3A CARTRIDGE DELORA GRALORA LILY MISS OSF PEANUT PSOFT PVERA RANDLORA ROAD SHIRA TINYLORA
        WAVEFT
        """
    ),
    lora_options=TOOLKIT.lora_options
    | _names(
        """
        alora_invocation_tokens arrow_config ensure_weight_tying lora_ga_config peft_version
        qalora_group_size target_parameters use_bdlora use_qalora
        """
    ),
)
