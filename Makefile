PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test floors consumers

demo: .venv/.installed
	mkdir -p build
	$(BIN)/calib quantize models/fashion.onnx models/fashion-samples.npz -o build/int8.onnx --save-stats build/stats.h5
	$(BIN)/calib show build/stats.h5 --sort harm
	$(BIN)/calib compare models/fashion.onnx build/int8.onnx models/fashion-samples.npz

test: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto

# Run the tests on the oldest version that pyproject.toml allows of each library.
floors: build/floors/.installed
	build/floors/bin/pytest -q -n auto $(TESTS)

build/floors/.installed: pyproject.toml
	$(PYTHON) -m venv build/floors
	grep -oE '"[A-Za-z0-9_-]+(\[[a-z]+\])?>=[0-9.]+' $< | sed -E 's/"//; s/\[.*\]//; s/>=/==/' > build/floors/pins.txt
	build/floors/bin/pip install --quiet --constraint build/floors/pins.txt --editable '.[dev]'
	touch $@

# Have AIMET, Quark, ModelOpt and Rockchip's toolkit read our files. Their environments take several GB in build/.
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
