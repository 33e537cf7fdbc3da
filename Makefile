PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint bench

train: .venv/.core
	$(BIN)/rl-lightning fit --preset ppo-cartpole

test: lint
	$(BIN)/pytest -q -n 2 --dist loadgroup

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python -m benchmarks.learning
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.faults

# torch goes first and alone, so that no other package picks its build.
.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$$(grep '^torch==' constraints.txt)"
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.core
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
