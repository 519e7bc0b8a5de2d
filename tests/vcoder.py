"""A tiny VCoder checkpoint in the original's files, and its replies from plain CLIP and Llama calls."""

import io
import json
from pathlib import Path

import PIL.Image
import sentencepiece
import torch
import transformers
from torch.nn.functional import gelu, linear

from tests import tiny

SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
VOCABULARY = 400
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
CONFIG = tiny.SHAPE | {
    "model_type": "vcoder_ds_llava",
    "architectures": ["VCoderDSLlavaLlamaForCausalLM"],
    "vocab_size": VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
    "image_aspect_ratio": "pad",
    "mm_vision_select_layer": -2,
    "mm_vision_select_feature": "patch",
    "mm_vcoder_lm_emb": True,
    "use_mm2_proj": True,
    **{f"{kind}mm_projector_type": "mlp2x_gelu" for kind in ("", "seg_", "depth_")},
    **{f"{kind}mm_hidden_size": TOWER["hidden_size"] for kind in ("", "seg_", "depth_")},
}


def picture(seed, size=(40, 23)):
    noise = torch.randint(256, (size[1], size[0], 3), generator=torch.Generator().manual_seed(seed))
    return PIL.Image.fromarray(noise.byte().numpy())


def save_tower(folder):
    """A whole CLIP, with its text half, as OpenAI's is."""
    torch.manual_seed(0)
    text = TOWER | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=TOWER | {"image_size": 16, "patch_size": 8}, initializer_factor=3.0
    )
    transformers.CLIPModel(config).save_pretrained(folder)
    options = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 16, "crop_size": 16, "resample": 3}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(options))
    return str(folder)


def save(folder, tower, **changes):
    """A change to None leaves that option out."""
    folder.mkdir(exist_ok=True)
    config = CONFIG | {"mm_vision_tower": tower} | changes
    config = {name: value for name, value in config.items() if changes.get(name, "") is not None}
    (folder / "config.json").write_text(json.dumps(config))
    weights = tiny.make_model(vocab_size=VOCABULARY).state_dict()
    for name in ("mm", "seg_mm", "depth_mm", "mm2"):
        kind = config.get(f"{name.removesuffix('2')}_projector_type")
        for layer, width in {"linear": {"": 32}, "mlp2x_gelu": {".0": 32, ".2": 64}}.get(kind, {}).items():
            weights[f"model.{name}_projector{layer}.weight"] = 0.2 * torch.randn(64, width)
            weights[f"model.{name}_projector{layer}.bias"] = 0.2 * torch.randn(64)
    weights["model.vcoder_lm_emb.weight"] = torch.randn(VOCABULARY, 64)
    weights["model.vision_tower.vision_tower.vision_model.pre_layrnorm.bias"] = torch.randn(32)
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = 1e4 ** -(torch.arange(8) / 8)
    shards = {name: f"pytorch_model-0000{1 + place % 2}-of-00002.bin" for place, name in enumerate(weights)}
    for shard in set(shards.values()):
        torch.save({name: weights[name].half() for name in weights if shards[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    _save_tokenizer(folder)
    return str(folder)


def _save_tokenizer(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*tiny.CORPUS, SYSTEM, "USER: What is this? ASSISTANT:"]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    options = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(options | names))


class Reference:
    def __init__(self, folder):
        self.config = json.loads(Path(folder, "config.json").read_text())
        shards = [torch.load(file) for file in Path(folder).glob("pytorch_model-*.bin")]
        self.weights = {name: tensor.float() for shard in shards for name, tensor in shard.items()}
        self.llama = tiny.make_model(vocab_size=VOCABULARY, rms_norm_eps=self.config["rms_norm_eps"])
        self.llama.load_state_dict({name: self.weights[name] for name in self.llama.state_dict()})
        self.clip = transformers.CLIPVisionModel.from_pretrained(self.config["mm_vision_tower"])
        self.images = transformers.CLIPImageProcessor.from_pretrained(self.config["mm_vision_tower"])
        self.pieces = sentencepiece.SentencePieceProcessor(str(Path(folder, "tokenizer.model")))

    @torch.no_grad()
    def reply(self, *parts, count=6):
        """Greedy tokens and their log-probabilities. A part is text, ids, or a projector and a picture."""
        rows = torch.cat([self._embedded(part) for part in ([1], *parts)])
        tokens, logprobs = [], []
        while len(tokens) < count and 2 not in tokens:
            best = self.llama(inputs_embeds=rows[None]).logits[0, -1].log_softmax(-1).max(0)
            tokens.append(int(best.indices))
            logprobs.append(float(best.values))
            rows = torch.cat([rows, self._embedded(tokens[-1:])])
        return tokens, logprobs

    def _embedded(self, part):
        if not isinstance(part, tuple):
            ids = self.pieces.encode(part) if isinstance(part, str) else part
            return self.llama.get_input_embeddings()(torch.tensor(ids))
        projector, image = part
        if self.config.get("image_aspect_ratio") == "pad":
            side = max(image.size)
            square = PIL.Image.new("RGB", (side, side), tuple(int(255 * x) for x in self.images.image_mean))
            square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
            image = square
        pixels = self.images(image, return_tensors="pt").pixel_values
        states = self.clip(pixels, output_hidden_states=True).hidden_states
        rows = states[self.config["mm_vision_select_layer"]][0]
        if self.config["mm_vision_select_feature"] == "patch":
            rows = rows[1:]

        def layer(rows, index):
            name = f"model.{projector}_projector{index}"
            return linear(rows, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

        if self.config[f"{projector}_projector_type"] == "linear":
            return layer(rows, "")
        return layer(gelu(layer(rows, ".0")), ".2")
