PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo compile test lint speed

demo: .venv/base.installed
	$(BIN)/armful demo

# Otherwise the first minute of tests would run the default policy interpreted.
compile: .venv/test.installed
	$(BIN)/python -c 'import armful.plugins.auto.policy, armful.plugins.auto.compilation as c; c.compiler.compile_kernels()'

# More workers than cores, since many tests only wait on brokers.
test: compile
	$(BIN)/pytest -n 4 --dist worksteal

lint: .venv/test.installed .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

speed: .venv/test.installed .venv/peers.installed
	$(BIN)/python -m benchmarks.speed $(ARGUMENTS)

# Some systems ship Python without ensurepip, so the outer pip installs the inner one.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Armful needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv --without-pip .venv
	$(PYTHON) -m pip --python $(BIN)/python install --quiet pip

.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(if $(filter base,$*),,--no-compile) --editable ".$(if $(filter base,$*),,[$*])"
	@touch $@
