# Each target sets up all that it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
# The release that the figures in docs/ were measured with. Where it has no wheel, or with
# `TORCH=torch`, the newest is taken.
TORCH ?= torch==2.13.0
OLDEST_TRANSFORMERS = 5.17.0
VLLM_VENV ?= .venv-vllm

BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check
ECOSYSTEM = $(VENV)/ecosystem
OLDEST = $(VENV)/oldest

.PHONY: demo wheels lint gpu-check gpu-check-tiny test test-ecosystem test-oldest test-models
.PHONY: test-wheel test-git test-vllm test-arm test-sanitizers test-openmp test-docs test-kernels
.PHONY: test-templates

demo: $(VENV)/.installed
	$(BIN)/hf-hybrid-spec demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

# The GPU's kernels: compiled for each GPU by the newest and the oldest Triton, and interpreted.
test-kernels: $(VENV)/.installed-dev $(OLDEST)/.installed
	$(BIN)/python -m pytest -q -n 2 -m slow tests/backends
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -m pytest -q -n 2 --disable-plugin-autoload \
		-p xdist tests/backends/cuda/test_compiling.py

# For every system, from any one, into dist/.
wheels:
	$(PYTHON) -m venv build/venv
	for target in linux-x86_64 linux-aarch64 darwin-arm64 win32-amd64; do \
		HF_HYBRID_SPEC_TARGET=$$target build/venv/bin/pip wheel --quiet --no-deps -w dist . || exit; done

# These three run the tests of the C code on other builds of it. They need Debian's packages
# qemu-user and libc6-arm64-cross; gcc; and libomp5.
C_TESTS = tests/backends/cpu/kernels/test_gemm.py tests/backends/cpu/test_fused_decoder.py tests/backends/cpu/test_formats.py \
	tests/backends/cpu/test_quantized.py
C_POLICY_TESTS = tests/policy/test_tree.py tests/policy/test_allocation.py
PYTEST_WITH = $(BIN)/python -m pytest -q -p tests.native.

test-arm: $(VENV)/.installed-dev
	$(PYTEST_WITH)arm $(C_TESTS) $(C_POLICY_TESTS) -k "not thread and not long_prompt"

test-sanitizers: $(VENV)/.installed-dev
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so.6)" \
		ASAN_OPTIONS=detect_leaks=0 $(PYTEST_WITH)sanitizers --capture=sys $(C_TESTS) tests/policy

test-openmp: $(VENV)/.installed-dev
	$(PYTEST_WITH)intel_openmp $(C_TESTS)

# These libraries are large, so they get an environment of their own.
$(ECOSYSTEM)/.installed-all: pyproject.toml
	$(MAKE) VENV=$(ECOSYSTEM) $(ECOSYSTEM)/.installed
	$(ECOSYSTEM)/bin/python -m pip install --quiet -e ".[ecosystem]"
	touch $@

$(ECOSYSTEM)/node_modules/.bin/codex: | $(ECOSYSTEM)/.installed-all
	npm install --silent --no-audit --no-fund --prefix $(ECOSYSTEM) @openai/codex

test-ecosystem: $(ECOSYSTEM)/.installed-all $(ECOSYSTEM)/node_modules/.bin/codex
	PATH="$(abspath $(ECOSYSTEM))/node_modules/.bin:$$PATH" $(ECOSYSTEM)/bin/python -m pytest -q tests/ecosystem

test-docs: $(ECOSYSTEM)/.installed-all
	$(ECOSYSTEM)/bin/python -m tests.manual.run

# The plugins that the newer packages declare are missing from the older ones that hide them.
test-oldest: $(VENV)/.installed-dev $(OLDEST)/.installed
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -c \
		"import transformers; assert transformers.__version__ == '$(OLDEST_TRANSFORMERS)'"
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -m pytest -q -n 2 -m "not real and not ray and not slow" \
		--disable-plugin-autoload -p xdist

# A tiny random model of every type. Offline, since some default configs would fetch a backbone.
test-models: $(VENV)/.installed-dev
	HF_HUB_OFFLINE=1 $(BIN)/python -m tests.zoo.sweep

# The round trip of a reply, through every chat template under the folder TEMPLATES.
test-templates: $(VENV)/.installed-dev
	$(BIN)/python -m tests.dialects.round_trip "$(TEMPLATES)"

# Each installs the package in a clean environment of its own, and runs the demo there.
test-wheel test-git:
	$(PYTHON) tests/check_release.py $(@:test-%=%) "$(TORCH)"

# This one installs nothing: it runs in the environment of PYTHON, whose PyTorch must see a GPU.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

gpu-check-tiny: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.gpu_check --tiny
	$(BIN)/python -m benchmarks.gpu_check.counts

# The real vLLM on the CPU, for Linux. It pins other releases, so it has an environment of its own.
test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m pytest -q -c /dev/null --rootdir . --noconftest tests/vllm_plugin/real/check.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)" || $(INSTALL) torch
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -e ".[dev]"
	touch $@

# A folder that is put before the environment's own packages, so PyTorch is installed only once.
$(OLDEST)/.installed: pyproject.toml tools/floors.py | $(VENV)/.installed-dev
	rm -rf $(OLDEST)
	$(INSTALL) --target $(OLDEST) $$($(BIN)/python tools/floors.py)
	touch $@

$(VLLM_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --quiet --disable-pip-version-check "$(TORCH)"
	$(VLLM_VENV)/bin/python tests/vllm_plugin/real/install.py vllm==0.35.0 "$(TORCH)" triton pytest -e .
	touch $@
