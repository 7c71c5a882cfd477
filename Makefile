PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test consumers

demo: .venv/.installed
	mkdir -p build
	$(BIN)/calib record models/fashion.onnx models/fashion-samples.npz -o build/stats.h5
	$(BIN)/calib show build/stats.h5
	$(BIN)/calib quantize models/fashion.onnx build/stats.h5 -o build/int8.onnx
	$(BIN)/calib compare models/fashion.onnx build/int8.onnx models/fashion-samples.npz

test: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto

# Have AIMET, Quark and ModelOpt read our exports. Their environments take 5 GB in build/.
consumers: .venv/.installed-dev
	$(BIN)/python tests/consumers/check.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
