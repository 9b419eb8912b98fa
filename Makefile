# Each target installs what it needs into a virtual environment first.
PYTHON ?= python3
VENV ?= .venv
# The release that the tests' oracle is known to work with.
TORCH ?= torch==2.13.0
# Passed to pytest: make test TESTS="-k store"
TESTS ?=

BIN := $(abspath $(VENV))/bin
NATIVE := $(shell find csrc -name '*.cc' -o -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
PROJECT := pyproject.toml setup.py CMakeLists.txt

DEMO := $(BIN)/knnmt translate --model google-t5/t5-small --from en --to de
SENTENCE ?= Copy the card to another board to share it with your team.

SANITIZED := build/sanitize
COPIED := $(PROJECT) README.md LICENSE csrc knnmt bench docs examples python_tests

.PHONY: demo install test lint format sanitize clean

demo: install
	@printf '\nEnglish:          %s\n' "$(SENTENCE)"
	@line=$$(echo "$(SENTENCE)" | $(DEMO)) && printf 'The model alone:  %s\n' "$$line"
	@line=$$(echo "$(SENTENCE)" | $(DEMO) --memory examples/memory.tsv) && \
		printf 'With the memory:  %s\n' "$$line"

install: $(VENV)/.installed

test: $(VENV)/.developing
	$(BIN)/python -m pytest $(TESTS)

lint: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/.developing
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

# Builds and tests a copy, so the usual build stays as it is. Python itself is not instrumented:
# the runtime must be preloaded, with libstdc++ for its exception hook, and Python's leaks ignored.
# pytest leaves the file descriptors alone, or a fatal report would be lost with its capture.
sanitize: $(VENV)/.developing
	mkdir -p $(SANITIZED)
	cd $(SANITIZED) && rm -rf $(COPIED)
	tar -c --exclude='*.so' --exclude=__pycache__ $(COPIED) | tar -x -C $(SANITIZED)
	ln -sfn $(abspath ../shared) $(SANITIZED)/../shared
	cd $(SANITIZED) && PATH="$(BIN):$$PATH" KNNMT_SANITIZE=1 KNNMT_CUDA=0 \
		$(BIN)/python setup.py --quiet build_ext --inplace
	cd $(SANITIZED) && PYTHONPATH="$$PWD" \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
		$(BIN)/python -m pytest --capture=sys $(TESTS)

clean:
	rm -rf build dist *.egg-info knnmt/*.so $(VENV)/.installed $(VENV)/.developing

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(PROJECT) $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.developing: $(PROJECT) $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[test,lint]" "setuptools>=77" pybind11 cmake ninja
	touch $@ $(VENV)/.installed
