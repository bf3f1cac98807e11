# Everything lives in .venv. `make demo` and `make test` need only Python 3.11+, make and g++.
PYTHON ?= python3
MAKEFLAGS += --jobs=2
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
TRANSFORMERS_4 := $(VENV)/transformers-4/site-packages
COLAB := $(VENV)/colab/site-packages
PYTEST := -m pytest --numprocesses 2 --dist loadgroup
CORE := $(patsubst %,tests/test_%.py,watching bucketing precision replicas findings tpu)

.PHONY: demo test test-faults test-versions lint browser

demo: $(VENV)/installed
	$(BIN)/jupyter lab notebooks/1-quickstart.ipynb $(if $(filter 0,$(shell id -u)),--allow-root)

# The tests start a thousand processes, which would each compile our source under PYTHONDONTWRITEBYTECODE.
test: lint browser $(TRANSFORMERS_4) $(COLAB)
	$(BIN)/python -m compileall -q xla_dash
	$(BIN)/python $(PYTEST)

test-faults: $(VENV)/installed
	FAULT_ROUNDS=200 STOP_CYCLES=50 $(BIN)/pytest tests/test_faults.py tests/test_endings.py

# The core tests on Kaggle's torch-xla, and on Colab's Python. Needs python3.13 with a shared libpython.
test-versions: $(VENV)/kaggle $(VENV)/python-3.13
	$(VENV)/kaggle/bin/python $(PYTEST) $(CORE)
	$(VENV)/python-3.13/bin/python $(PYTEST) $(CORE) -k 'not transformers_4 and not older_mask'

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The system's Chromium if there is one, or apt can give us one; else Playwright's own.
browser: $(VENV)/installed
	@command -v chromium || command -v google-chrome \
		|| { [ "$$(id -u)" = 0 ] && grep -qx ID=debian /etc/os-release \
			&& apt-get update -qq && apt-get install -qq --yes chromium; } \
		|| $(BIN)/playwright install --with-deps chromium

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(INSTALL) --editable '.[cpu]' --group dev
	$(BIN)/xla-dash setup fairseq
	touch $@

# The older major release, beside the newest, for the tests that cover both.
$(TRANSFORMERS_4): | $(VENV)/installed
	$(INSTALL) --target $@ 'transformers==4.57.*' 'datasets==4.*'

# Colab's notebook packages, with the last Notebook that can show its ipywidgets.
$(COLAB): | $(VENV)/installed
	$(INSTALL) --target $@ notebook==6.5.7 ipywidgets==7.7.1 plotly==5.24.1 anywidget==0.9.21 \
		ipython==7.34.0 ipykernel==6.17.1 psutil==5.9.5 'setuptools<80'

$(VENV)/kaggle: PACKAGES := . torch==2.8.0 torch-xla==2.8.0 'transformers==4.57.*' 'datasets==4.*' accelerate
$(VENV)/python-3.13: PACKAGES := '.[cpu]' datasets
$(VENV)/python-3.13: PYTHON := python3.13
$(VENV)/kaggle $(VENV)/python-3.13: | $(VENV)/installed
	$(PYTHON) -m venv --without-pip $@
	$(INSTALL:$(BIN)/python=$@/bin/python) --editable $(PACKAGES) \
		hypothesis pandas pytest-timeout pytest-xdist tensorboard
