PYTHON ?= python3
# Pinned for development and CI only. The package itself runs on torch 2.5.1 and later.
TORCH ?= torch==2.13.0
# tests/server and tests/deploy need packages that the stock Inference Endpoints image does not have.
HANDLER_TESTS = tests --ignore tests/server --ignore tests/deploy

.PHONY: demo test test-old lint gpu gpu-tests gpu-benchmark

demo: .venv/.ready
	.venv/bin/endpoint generate "Ada Lovelace, 36, writes programs and studies mathematics. Describe her as JSON." \
		--schema examples/person.schema.json

test: .venv/.ready
	.venv/bin/pytest $(PYTEST_FLAGS)

test-old: .venv-old/.ready
	.venv-old/bin/pytest -o cache_dir=.venv-old/pytest-cache $(HANDLER_TESTS) $(PYTEST_FLAGS)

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
	.venv/bin/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@

# The image's libraries first and then requirements.txt, in the order that the host installs them.
.venv-old/.ready: requirements.txt tests/old-stack.txt
	$(PYTHON) -m venv .venv-old
	.venv-old/bin/pip install --quiet $(TORCH) -r tests/old-stack.txt pytest pytest-timeout hypothesis scipy
	.venv-old/bin/pip install --quiet -r requirements.txt
	touch $@
