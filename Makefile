PYTHON ?= python3
# Pinned for development and CI only. The package itself runs on torch 2.5.1 and later.
TORCH ?= torch==2.13.0
ALL_TESTS = $(sort $(wildcard tests/test_*.py) $(patsubst %/,%,$(dir $(wildcard tests/*/__init__.py))))
# These test code that calls neither transformers nor peft, apart from reading a vocabulary.
STACK_FREE_TESTS = tests/decoding tests/grammar
# tests/server and tests/deploy need packages that the stock Inference Endpoints image does not have.
HANDLER_TESTS = $(filter-out tests/server tests/deploy tests/trained $(STACK_FREE_TESTS),$(ALL_TESTS)) tests/grammar/test_vocabulary.py

.PHONY: demo test test-old test-models lint gpu gpu-tests gpu-benchmark

demo: .venv/.ready
	.venv/bin/endpoint generate "Ada Lovelace, 36, writes programs and studies mathematics. Describe her as JSON." \
		--schema examples/person.schema.json

# Tiny models gain nothing from more threads, so the cores go to separate processes.
test test-old: export OMP_NUM_THREADS = 1

test: .venv/.ready
	.venv/bin/pytest --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

test-old: .venv-old/.ready
	.venv-old/bin/pytest -o cache_dir=.venv-old/pytest-cache $(HANDLER_TESTS) $(PYTEST_FLAGS)

# Each file loads one trained model, and has a process of its own so that only one is in memory at a time.
test-models: .venv/.ready
	@failed=0; for file in tests/trained/test_*.py; do \
		.venv/bin/pytest -m trained $$file $(PYTEST_FLAGS) || failed=1; \
	done; exit $$failed

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# These install nothing: a machine with a GPU brings its own torch, so PYTHON must have the dependencies.
gpu: gpu-tests
	$(MAKE) gpu-benchmark

gpu-tests:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"torch {torch.__version__} sees no CUDA device")'
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -m gpu $$(grep -rl --include "test_*.py" mark.gpu tests) $(PYTEST_FLAGS)

gpu-benchmark:
	HF_HUB_OFFLINE=1 $(PYTHON) -m endpoint bench --shape 8b --triton on $(GPU_FLAGS)
	HF_HUB_OFFLINE=1 $(PYTHON) -m endpoint bench --shape 8b --lora --triton on $(GPU_FLAGS)

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile $(TORCH) --editable '.[dev]'
	touch $@

# The image's libraries first and then requirements.txt, in the order that the host installs them.
.venv-old/.ready: requirements.txt tests/old-stack.txt
	$(PYTHON) -m venv .venv-old
	.venv-old/bin/pip install --quiet --no-compile $(TORCH) -r tests/old-stack.txt pytest pytest-timeout hypothesis scipy
	.venv-old/bin/pip install --quiet --no-compile -r requirements.txt
	touch $@
