# Ray has no build for a later Python.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin

.PHONY: install demo test test-quick test-gpu lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	@$(PYTHON) --version | grep -qF ' $(VERSION).' || { echo "This needs Python $(VERSION). Install it, or name it: make PYTHON=PATH" && false; }
	test -x $(BIN)/pip -a -d .venv/lib/python$(VERSION) || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/tiger demo

# One more process than two cores, since many tests wait for servers.
test: install
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

# The mathematics, the data and the stored formats, with no cluster and no compiler.
QUICK := models pipeline/config pipeline/data pipeline/runs pipeline/inference/test_sampler.py pipeline/networks/test_build.py \
	pipeline/train/test_gan.py test_layers.py test_released.py
test-quick: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(addprefix tests/,$(QUICK)) \
		-k 'not (kernels or compiled or sharding or placeholder or download or s3 or ray)' $(ARGS)

test-gpu: install
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("There is no GPU.")'
	TIGER_TEST_GPU=1 $(BIN)/pytest tests/models/test_kernels.py tests/test_gpu.py --numprocesses 6

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p tiger_gan
