"""A model's own forward pass over a flat batch, with our attention and our products put in while it runs."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from endpoint.errors import UnavailableError
from endpoint.model.adapters import BASE
from endpoint.model.adapters.routing import RoutedLora, Wrapper
from endpoint.model.loaded import LoadedModel
from endpoint.runners.cuda.batch import MOST_ROWS, Batch, UploadedPass
from endpoint.runners.cuda.forward import Stores
from endpoint.runners.cuda.lora_tables import LoraTables, site_name
from endpoint.runners.cuda.pool_attention import Heads, PoolAttention, Scoring
from endpoint.runners.cuda.products import RANK_ROOM, Product

# A prime, so that the axis of the tokens can be told in any layer's input.
_SURVEY_TOKENS = 7
# Past the original length these would change their frequencies, but the context ends there. Asking would
# read the positions back from the device, which a CUDA graph cannot do.
_GROWING_ROPES = ("dynamic", "longrope")


@contextmanager
def replaced(entries: dict[str, Any], name: str, value: object) -> Iterator[None]:
    before = entries[name]
    entries[name] = value
    try:
        yield
    finally:
        entries[name] = before


def model_configs(model: nn.Module) -> list[Any]:
    """The configs from which the model's parts read the name of their attention function."""
    configs = {id(module.config): module.config for module in model.modules() if "config" in vars(module)}
    return [config for config in configs.values() if hasattr(config, "_attn_implementation_internal")]


@contextmanager
def attention_named(configs: list[Any], name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(replaced(vars(config), "_attn_implementation_internal", name))
        yield


@contextmanager
def logits_only_at(model: Any, rows: Tensor) -> Iterator[None]:
    """Whatever the model does to its logits afterwards, such as a soft cap, it still does."""
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, rows]):
        yield


class _ProductLayer(Wrapper):
    def __init__(self, product: Product) -> None:
        super().__init__(product.layers[0])
        self.product = product
        self.adapters: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1]).contiguous()
        return self.product.whole(flat, self.adapters).view(*x.shape[:-1], -1)


class OwnForward:
    """Implements `FlatForward` for any model that takes an attention function from transformers' registry.

    Raises `UnavailableError` for the others. Between passes the model is as it was loaded.
    """

    description = "the model's own forward pass"

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._model = loaded.model
        self._accepted = inspect.signature(self._model.forward).parameters
        self._configs = model_configs(self._model)
        self.scorings: dict[int, Scoring] = {}
        self.products: list[Product] = []
        self.sites: dict[str, int] = {}
        self._stand_ins: list[tuple[nn.Module, str, _ProductLayer]] = []
        self._ropes = [
            each for each in self._model.modules() if vars(each).get("rope_type") in _GROWING_ROPES
        ]
        self.fixed_adapter = loaded.adapters.default
        inputs_seen = self._survey()
        self._ran = {site_name(name) for name in inputs_seen}
        self._require_windows()
        for name, module in self._model.named_modules():
            if self._takes_every_token(name, module, inputs_seen.get(name, [])):
                self._add_site(name, module)
        tables = LoraTables(self._model, self.sites, self.serves_adapters_at, loaded.device)
        if self.fixed_adapter in tables.served:
            self.fixed_adapter = BASE

    def serves_adapters_at(self, name: str) -> bool:
        # An image encoder does not run on text. An expert may, even if it did not in the survey.
        return self._loaded.processor is not None and name not in self._ran and "experts" not in name

    def prepare(self, attention: PoolAttention, largest: int, context: int) -> None:
        self._attention = attention
        shape = (min(largest, MOST_ROWS), self._loaded.vocab_size)
        self._logits = torch.zeros(shape, dtype=self._logits_dtype, device=self._loaded.device)
        # The graphs read these by address, even after the model has put others in their place.
        self._kept = [tensor.data for tensor in (*self._model.parameters(), *self._model.buffers())]

    def embed(self, batch: Batch, uploaded: UploadedPass) -> None:
        """The model does that itself."""

    def body(self, batch: Batch, stores: Stores, adapters: Tensor | None) -> None:
        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
            own = stores[module.layer_idx]
            for store, states in zip(own, (key, value), strict=True):
                store.index_copy_(0, batch.slots, states[0].transpose(0, 1).to(store.dtype))
            queries = query[0].transpose(0, 1).to(own[0].dtype).contiguous()
            mixed = self._attention(queries, own, batch, _scoring(query, options))
            return mixed[None].to(value.dtype), None

        with ExitStack() as stack:
            stack.enter_context(self._loaded.adapters.applied([self.fixed_adapter]))
            stack.enter_context(logits_only_at(self._model, batch.wanted))
            for parent, attribute, layer in self._stand_ins:
                layer.adapters = adapters
                stack.enter_context(replaced(parent._modules, attribute, layer))
            self._logits[: len(batch.wanted)] = self._call(batch.ids, batch.positions, attend)

    def logits(self, batch: Batch, uploaded: UploadedPass) -> Tensor:
        return self._logits[: uploaded.logit_rows].to(torch.float32, copy=True)

    def _call(self, ids: Tensor, positions: Tensor, attend: Callable[..., Any]) -> Tensor:
        # The registry is shared by every model in the process.
        name = f"pool_{id(self)}"
        # With no mask, some models look for padding among the ids, which waits on the device.
        extra = {"attention_mask": torch.ones_like(ids)[None]}
        if "cache_position" in self._accepted:
            extra["cache_position"] = positions
        with ExitStack() as stack:
            ALL_ATTENTION_FUNCTIONS[name] = attend
            stack.callback(ALL_ATTENTION_FUNCTIONS.pop, name)
            stack.enter_context(attention_named(self._configs, name))
            for rope in self._ropes:
                stack.enter_context(replaced(vars(rope), "rope_type", "default"))
            output = self._model(input_ids=ids[None], position_ids=positions[None], use_cache=False, **extra)
        return output.logits[0]

    def _survey(self) -> dict[str, list[Tensor | None]]:
        """One pass that notes each layer's attention. Gives the first input of each call, by module name."""
        names = {module: name for name, module in self._model.named_modules()}
        inputs_seen: dict[str, list[Tensor | None]] = defaultdict(list)
        heads: set[Heads] = set()

        def note_input(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            inputs_seen[names[module]].append(inputs[0] if len(inputs) == 1 else None)

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
            if (
                module.layer_idx in self.scorings
                or key.shape != value.shape
                or key.shape[2] != _SURVEY_TOKENS
            ):
                raise UnavailableError(
                    "its attention does not have one key and one value of a size for each token"
                )
            self.scorings[module.layer_idx] = _scoring(query, options)
            heads.add(Heads(query.shape[1], key.shape[1], key.shape[3]))
            return torch.zeros_like(query).transpose(1, 2).contiguous(), None

        if "position_ids" not in self._accepted:
            raise UnavailableError("its forward pass takes no positions")
        positions = torch.arange(_SURVEY_TOKENS, device=self._loaded.device)
        with ExitStack() as stack:
            for module in names:
                stack.enter_context(module.register_forward_pre_hook(note_input))
            stack.enter_context(self._loaded.adapters.applied([self.fixed_adapter]))
            self._logits_dtype = self._call(positions + 5, positions, attend).dtype
        if not heads:
            raise UnavailableError("it takes no attention function from transformers' registry")
        if len(heads) > 1:
            raise UnavailableError("its layers have heads of different numbers or sizes")
        self.heads = heads.pop()
        return inputs_seen

    def _require_windows(self) -> None:
        """A model that keeps its window in its mask alone would differ only on long texts."""
        config = self._model.config.get_text_config()
        window = getattr(config, "sliding_window", None) or self._loaded.context_length
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
        slides = getattr(config, "use_sliding_window", True) and "sliding_attention" in layer_types
        passed_on = any(scoring.window for scoring in self.scorings.values())
        if slides and window < self._loaded.context_length and not passed_on:
            raise UnavailableError("it does not tell an attention function of its sliding window")

    def _takes_every_token(self, name: str, module: nn.Module, inputs: list[Tensor | None]) -> bool:
        """Whether it is a linear layer, perhaps with LoRAs, whose rows are the batch's tokens in order."""
        base = module.base_layer if isinstance(module, RoutedLora) else module
        # Other subclasses of Linear, such as the routers of experts, may do more than a product.
        is_linear = type(base) in (nn.Linear, Conv1D) or type(base).__name__ in ("Linear4bit", "Linear8bitLt")
        if not is_linear or module is self._model.get_output_embeddings():
            return False
        if {"base_layer", "copies", "experts", "modules_to_save"} & set(name.split(".")):
            return False
        if isinstance(module, RoutedLora) and any(
            len(down) > RANK_ROOM for down, _ in module.factors.values()
        ):
            return False
        if len(inputs) != 1 or inputs[0] is None or inputs[0].dtype != self._loaded.dtype:
            return False
        return inputs[0].shape[:-1] in ((_SURVEY_TOKENS,), (1, _SURVEY_TOKENS))

    def _add_site(self, name: str, module: nn.Module) -> None:
        base = module.base_layer if isinstance(module, RoutedLora) else module
        product = Product([base], len(self.sites), self._loaded.dtype)
        self.products.append(product)
        self.sites[name] = product.first_layer
        parent, _, attribute = name.rpartition(".")
        self._stand_ins.append((self._model.get_submodule(parent), attribute, _ProductLayer(product)))


def _scoring(query: Tensor, options: dict[str, Any]) -> Scoring:
    """From what transformers passes to an attention function."""
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return Scoring(scale, options.get("sliding_window"), options.get("softcap"), options.get("s_aux"))
