"""Plain `generate` and transformers' own continuous batching, in float32, as peers in the speed benchmark."""

from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from benchmarks.jobs import CHAT, UnavailableError

# The defaults suit a GPU. On a CPU, small pages let prompts share the template's opening, small batches keep
# the attention mask small, and a fixed pool does not claim most of the free memory.
BATCHING = {"page_size": 8, "num_blocks": 2048, "max_batch_tokens": 128, "max_requests_per_batch": 16}


def _load(model):
    transformers.logging.disable_progress_bar()
    dtype = "dtype" if int(transformers.__version__.split(".")[0]) >= 5 else "torch_dtype"
    return AutoModelForCausalLM.from_pretrained(model, **{dtype: torch.float32})


class Plain:
    """Always greedy, which is its fastest."""

    def __init__(self, model, threads):
        torch.set_num_threads(threads)
        self._model, self._tokenizer = _load(model), AutoTokenizer.from_pretrained(model)

    def describe(self):
        return f"transformers {transformers.__version__}, torch {torch.__version__}, float32, greedy"

    def generate(self, job):
        ids, _ = self._generate(job)
        return [self._tokenizer.decode(ids, skip_special_tokens=True)], len(ids)

    def scored_tokens(self, job):
        ids, logits = self._generate(job, output_logits=True)
        return [(token, float(row[0].log_softmax(-1)[token])) for token, row in zip(ids, logits, strict=True)]

    def close(self):
        pass

    def _generate(self, job, **options):
        (prompt,) = job.prompts
        ids = torch.tensor([prompt.ids])
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=0 if job.may_end else job.tokens,
            max_new_tokens=job.tokens,
            return_dict_in_generate=True,
            **options,
        )
        return output.sequences[0, len(prompt.ids) :].tolist(), output.logits


class ContinuousBatching:
    """One manager that stays up, as in a server. Its sampling options are fixed when it starts."""

    def __init__(self, model, threads):
        if not hasattr(transformers, "ContinuousBatchingConfig"):
            raise UnavailableError(f"transformers {transformers.__version__} has no ContinuousBatchingConfig")
        torch.set_num_threads(threads)
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        # On a thread that then ends, or its idle OpenMP workers would slow the manager's own thread.
        with ThreadPoolExecutor(1) as loader:
            self._manager = loader.submit(self._build_manager, model).result()
        self._manager.start()

    def describe(self):
        options = ", ".join(f"{name} {value}" for name, value in BATCHING.items())
        return f"transformers {transformers.__version__}, float32, {options}"

    def generate(self, job):
        assert job.sampling == CHAT and not job.may_end
        self._manager.add_requests([prompt.ids for prompt in job.prompts], max_new_tokens=job.tokens)
        replies = []
        while len(replies) < len(job.prompts):
            result = self._manager.get_result(timeout=1)
            if result is None:
                if not self._manager.is_running():
                    raise RuntimeError("transformers' batching thread stopped")
            elif result.error:
                raise RuntimeError(result.error)
            elif result.is_finished():
                replies.append(result.generated_tokens)
        return self._tokenizer.batch_decode(replies, skip_special_tokens=True), sum(map(len, replies))

    def close(self):
        self._manager.stop(block=True)

    @staticmethod
    def _build_manager(model):
        # It has no min_new_tokens, so no token ends a reply.
        sampling = GenerationConfig(do_sample=True, eos_token_id=-1, **CHAT)
        return _load(model).init_continuous_batching(
            sampling, transformers.ContinuousBatchingConfig(**BATCHING)
        )
