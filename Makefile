# Every target sets up what it needs in .venv. Add extras with, for example: make test WITH=rtx
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# On a Jetson, TensorRT, OpenCV and numpy belong to the system's Python, and the CUDA bindings
# must match the board's CUDA (docs/jetson.md).
JETSON := $(wildcard /etc/nv_tegra_release)
ifeq ($(JETSON),)
CUDA := cuda
else
L4T := $(shell sed -n '1s/^. R\([0-9]*\).*/\1/p' $(JETSON))
BINDINGS_35 := cuda-python==11.8.2
BINDINGS_36 := cuda-bindings==12.*
PINS := "numpy<2" "$(or $(BINDINGS_$(L4T)),cuda-bindings==13.*)"
endif

# Peers and outside judges have needs of their own, so only these extras get the tested versions.
TESTED := jedic test lint cuda nvrtc rtx metrics browser
install = $(BIN)/python -m pip install -q $(if $(filter $(1),$(TESTED)),-c constraints.txt)
needs = $(addprefix $(VENV)/has-,jedic $(1) $(WITH))

.PHONY: demo test test-slow test-browser test-network test-ultralytics test-serving test-arm test-cameras gpu-test lint bench bench-gpu figures constraints clean

demo: $(call needs)
	$(BIN)/jedic demo

test: $(call needs,test)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

test-slow: $(call needs,test browser)
	$(BIN)/python -m pytest -q -m "slow and not network"

test-browser: $(call needs,test browser)
	$(BIN)/python -m pytest -q -rs -m "browser and not network" tests/report

test-network: $(call needs,test browser network $(if $(filter x86_64,$(shell uname -m)),rtx))
	$(BIN)/python -m pytest -q -m network

test-ultralytics: $(call needs,test ultralytics)
	$(BIN)/python -m pytest -q -m ultralytics

test-serving: $(call needs,test)
	$(BIN)/python -m pytest -q -rs -m serving tests/judges

test-arm: $(call needs,test)
	$(BIN)/python -m pytest -q -rs -n auto --maxprocesses 4 -m arm tests/judges

test-cameras: $(call needs,test)
	$(BIN)/python -m pytest -q -rs -m cameras tests/judges

gpu-test: $(call needs,test $(CUDA))
	$(BIN)/python -m pytest -rsP -m gpu tests/hardware

lint: $(call needs,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Its peers need OpenCV 4, which any other target's set-up may have replaced.
bench: $(call needs)
	$(call install,bench) -e ".[bench]" $(PINS)
	$(BIN)/python -m benchmarks

bench-gpu: $(call needs,$(CUDA))
	$(BIN)/python -m benchmarks gpu

figures: $(call needs)
	$(BIN)/python -m benchmarks dla int8

constraints: $(call needs)
	$(BIN)/python -m pip install -q uv
	$(BIN)/python -m tools.pin

clean:
	rm -rf $(VENV) build dist out *.egg-info

$(VENV)/has-jedic: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(if $(JETSON),--system-site-packages) $(VENV)
	$(BIN)/python -m pip install -q --upgrade pip -c constraints.txt
	$(call install,jedic) -e . $(PINS)
	touch $@

$(VENV)/has-%: $(VENV)/has-jedic
	$(call install,$*) -e ".[$*]" $(PINS)
	touch $@
