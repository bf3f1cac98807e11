# Everything lives in .venv. `make demo` and `make test` need only Python 3.11+, make and g++.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
TRANSFORMERS_4 := $(VENV)/transformers-4/site-packages

.PHONY: demo test lint browser

demo: $(VENV)/installed
	$(BIN)/jupyter lab notebooks/quickstart.ipynb $(if $(filter 0,$(shell id -u)),--allow-root)

test: lint browser $(TRANSFORMERS_4)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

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
