"""llama.cpp as a peer in the speed benchmark, through the C API that `llama-cpp-python` exposes.

That package's `Llama` class decodes one sequence at a time, and tests the whole vocabulary against the
grammar for every token. This follows llama.cpp's own server instead: slots that keep their last prompt, one
batch for all of them, and a grammar that looks at the whole vocabulary only after refusing the first draw.
"""

import ctypes
import json
import math
from dataclasses import dataclass, field

from benchmarks.jobs import UnavailableError

try:
    import llama_cpp as llama
    from llama_cpp.llama_grammar import json_schema_to_gbnf
except ImportError:
    raise UnavailableError('llama-cpp-python is not installed; pip install ".[peers]"') from None

MAX_SLOTS = 32
# Room in each slot for the reply, and for a later prompt that is a little longer.
SPARE_TOKENS = 128


@dataclass
class Slot:
    """One of llama.cpp's sequences."""

    id: int
    cached: list[int] = field(default_factory=list)
    # The tokens for the next batch. Empty while the slot is free.
    pending: list[int] = field(default_factory=list)
    reply: list[int] = field(default_factory=list)
    sampler: "Sampler | None" = None


class Sampler:
    def __init__(self, vocabulary, job, gbnf, seed, banned):
        self._chain = _chain(_stages(vocabulary, job.sampling, seed, banned))
        self._grammar = None
        self._owner = self._chain
        if gbnf:
            self._grammar = llama.llama_sampler_init_grammar(vocabulary, gbnf.encode(), b"root")
            self._owner = _chain([self._grammar, self._chain])

    def sample(self, context, row):
        token = llama.llama_sampler_sample(self._chain, context, row)
        if self._grammar is None:
            return token
        candidate = llama.llama_token_data(token, 1.0, 0.0)
        candidates = llama.llama_token_data_array(ctypes.pointer(candidate), 1, -1, False)
        llama.llama_sampler_apply(self._grammar, ctypes.byref(candidates))
        if candidate.logit == -math.inf:
            return llama.llama_sampler_sample(self._owner, context, row)
        llama.llama_sampler_accept(self._grammar, token)
        return token

    def free(self):
        llama.llama_sampler_free(self._owner)


def _stages(vocabulary, sampling, seed, banned):
    if banned:
        biases = (llama.llama_logit_bias * len(banned))(*((token, -math.inf) for token in banned))
        yield llama.llama_sampler_init_logit_bias(llama.llama_vocab_n_tokens(vocabulary), len(banned), biases)
    if sampling["temperature"] == 0:
        yield llama.llama_sampler_init_greedy()
        return
    # Top-k commutes with temperature, and leaves the other stages little to do.
    if "top_k" in sampling:
        yield llama.llama_sampler_init_top_k(sampling["top_k"])
    if sampling["temperature"] != 1:
        yield llama.llama_sampler_init_temp(sampling["temperature"])
    if "top_p" in sampling:
        yield llama.llama_sampler_init_top_p(sampling["top_p"], 1)
    yield llama.llama_sampler_init_dist(seed)


def _chain(stages):
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for stage in stages:
        llama.llama_sampler_chain_add(chain, stage)
    return chain


def _padded(cells):
    return 256 * math.ceil(cells / 256)


class LlamaCpp:
    def __init__(self, gguf, threads):
        if gguf is None:
            raise UnavailableError("no --gguf file was given")
        # For its loader and tokenizer only.
        self._loaded = llama.Llama(str(gguf), n_ctx=8, n_batch=8, verbose=False)
        self._vocabulary = llama.llama_model_get_vocab(self._loaded.model)
        tokens = range(self._loaded.n_vocab())
        self._end_tokens = {token for token in tokens if llama.llama_vocab_is_eog(self._vocabulary, token)}
        self._threads = threads
        self._context, self._shape, self._slot_tokens = None, None, 0

    def describe(self):
        kind = self._loaded.metadata.get("general.file_type")
        precision = "F16" if kind == str(llama.LLAMA_FTYPE_MOSTLY_F16) else f"not F16 (file type {kind})"
        features = (
            llama.llama_print_system_info().decode().replace(" = 1 |", "").removeprefix("CPU :").strip()
        )
        return f"llama-cpp-python {llama.__version__}, {precision}, {features}"

    def generate(self, job):
        prompts = [self._tokenize(prompt) for prompt in job.prompts]
        waiting = [ids for ids in prompts for _ in range(job.samples)]
        forks = len(prompts) == 1 and job.samples > 1
        self._fit_context(min(len(waiting), MAX_SLOTS), forks, max(map(len, prompts)), job.tokens)
        if forks:
            self._fork(prompts[0][:-1])
        gbnf = json_schema_to_gbnf(json.dumps(job.schema)) if job.schema else job.gbnf
        banned = () if job.may_end else self._end_tokens
        replies = []
        while waiting or any(slot.pending for slot in self._slots):
            for slot in self._slots:
                if waiting and not slot.pending:
                    slot.sampler = Sampler(self._vocabulary, job, gbnf, job.seed + len(waiting), banned)
                    self._assign(slot, waiting.pop(0))
            for slot, row in self._decode():
                token = slot.sampler.sample(self._context, row)
                slot.reply.append(token)
                if token in self._end_tokens or len(slot.reply) == job.tokens:
                    replies.append(slot.reply)
                    slot.sampler.free()
                else:
                    slot.pending = [token]
        texts = [self._loaded.detokenize(reply).decode(errors="replace") for reply in replies]
        return texts, sum(map(len, replies))

    def close(self):
        self._free_context()
        self._loaded.close()

    def _tokenize(self, prompt):
        ids = self._loaded.tokenize(prompt.text.encode(), add_bos=False, special=True)
        if ids != prompt.ids:
            raise RuntimeError("llama.cpp reads the prompt as other tokens; is --gguf made from --model?")
        return ids

    def _fit_context(self, slots, forks, prompt_tokens, new_tokens):
        """A context sized for the workload. It lasts, with its cache, until the workload changes."""
        if (slots, forks) == self._shape and prompt_tokens + new_tokens <= self._slot_tokens:
            return
        self._free_context()
        room = max(new_tokens, SPARE_TOKENS)
        self._shape, self._slot_tokens = (slots, forks), prompt_tokens + room
        options = llama.llama_context_default_params()
        # One cache for all slots is faster where they share a prompt, and one for each is where they do not.
        options.kv_unified = forks
        cells = _padded(prompt_tokens + slots * room) if forks else slots * _padded(self._slot_tokens)
        options.n_ctx = options.n_batch = cells
        options.n_seq_max = slots
        options.n_threads = options.n_threads_batch = self._threads
        self._context = llama.llama_init_from_model(self._loaded.model, options)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not make a context of {options.n_ctx} tokens")
        self._memory = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self._slots = [Slot(number) for number in range(slots)]

    def _free_context(self):
        if self._context:
            llama.llama_batch_free(self._batch)
            llama.llama_free(self._context)

    def _assign(self, slot, ids):
        """Keeps what the slot has cached of this prompt, short of the last token, whose logits are needed."""
        kept, limit = 0, min(len(slot.cached), len(ids) - 1)
        while kept < limit and slot.cached[kept] == ids[kept]:
            kept += 1
        llama.llama_memory_seq_rm(self._memory, slot.id, kept, -1)
        slot.cached, slot.pending, slot.reply = ids[:kept], ids[kept:], []

    def _fork(self, ids):
        """Computes a prompt once for all the slots."""
        first, *others = self._slots
        self._assign(first, ids)
        self._decode()
        for slot in others:
            llama.llama_memory_seq_rm(self._memory, slot.id, -1, -1)
            llama.llama_memory_seq_cp(self._memory, first.id, slot.id, -1, -1)
            slot.cached = list(ids)

    def _decode(self):
        """Runs all pending tokens as one batch. Returns each slot that had any, with its row of logits."""
        batch, row, outputs = self._batch, 0, []
        for slot in self._slots:
            if not slot.pending:
                continue
            for position, token in enumerate(slot.pending, len(slot.cached)):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, slot.id
                row += 1
            batch.logits[row - 1] = True
            outputs.append((slot, row - 1))
            slot.cached += slot.pending
            slot.pending = []
        batch.n_tokens = row
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return outputs
