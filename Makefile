PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The version that the tests and the published figures use. The package itself accepts a range.
TORCH := torch==2.13.0

# pip compiles no bytecode, since most modules are never imported. Those that are must keep theirs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo site test test-processors test-versions test-arm test-windows lint

demo: $(VENV)/hf.installed
	$(BIN)/heedful profile HuggingFaceTB/SmolLM2-135M-Instruct --generate --batch 1 --length 64 --new-tokens 8 --dtype float32
	$(BIN)/heedful bench --quick vision-train padded decode

site: $(VENV)/dev.installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

test: $(VENV)/dev.installed $(VENV)/natten.built $(VENV)/timm
	@# Two processes share the cores, so neither's idle threads may spin. Inductor compiles scalar code much sooner.
	OMP_WAIT_POLICY=passive TORCHINDUCTOR_VEC_ISA_OK=0 $(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-processors: $(VENV)/dev.installed
	OMP_WAIT_POLICY=passive $(BIN)/python tests/helpers/other_processors.py $(ARGS)

# It installs other releases of Transformers in .versions.
test-versions: $(VENV)/dev.installed
	OMP_WAIT_POLICY=passive $(BIN)/python .ci/try_transformers.py $(ARGS)

# Each of these two installs its own Python, in .emulated. The second Arm core runs even if the first fails.
test-arm:
	.ci/emulate/arm n1 tests/helpers/bare_kernels.py --instructions fma,portable,sdot $(ARGS); first=$$?; \
	.ci/emulate/arm v2 tests/helpers/bare_kernels.py --instructions fma,bfdot,smmla $(ARGS) && exit $$first

test-windows:
	.ci/emulate/windows tests/helpers/bare_kernels.py $(ARGS)
	.ci/emulate/windows tests/helpers/pytorchs_pool.py

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# A peer. Built in isolation it would download a second PyTorch, and with a GPU in sight it would compile its CUDA kernels.
$(VENV)/natten.built: $(VENV)/dev.installed
	$(BIN)/pip install --quiet --upgrade "setuptools>=77"
	CUDA_VISIBLE_DEVICES= $(BIN)/pip install --quiet --no-build-isolation --no-deps "natten==0.21.*"
	@touch $@

# For one stored pickle. Its torchvision does not import beside every PyTorch, so it stays off the path.
$(VENV)/timm: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ "timm==1.0.*"

$(VENV)/%.installed: pyproject.toml Makefile | $(BIN)/pip
	@echo "Installing heedful[$*] into $(VENV); the first time takes a few minutes."
	$(BIN)/pip install --quiet --no-compile $(TORCH) --editable ".[$*]"
	@touch $@
