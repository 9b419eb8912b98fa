# Each target installs what it needs into a virtual environment first.
# Ray, which the tests need, has no build for 3.15. Everything else also runs there.
PYTHON ?= python$(file < .python-version)
VENV ?= .venv
# The release that the tests' oracle is known to work with.
TORCH ?= torch==2.16.0
# Passed to pytest: make test TESTS="-k store"
TESTS ?=

BIN := $(abspath $(VENV))/bin
NATIVE := $(shell find csrc -name '*.cc' -o -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
PROJECT := pyproject.toml setup.py CMakeLists.txt

DEMO := $(BIN)/knnmt translate --model google-t5/t5-small --from en --to de
SENTENCE ?= Copy the card to another board to share it with your team.

SANITIZED := build/sanitize
COPIED := $(PROJECT) README.md LICENSE csrc knnmt bench docs examples python_tests

# `make gpu-check` has an environment of its own, because faiss-gpu and faiss-cpu cannot share one.
GPU_VENV ?= .venv-gpu
# Under compute-sanitizer, the test that holds Python's lock during a search fails or hangs.
SANITIZED_GPU_TESTS = $(GPU_PYTHON) -m pytest -k "cuda and not real_weights and not never_waits" \
	$(addprefix python_tests/test_,ops.py cuda_engine.py cuda_retrieval.py)

.PHONY: demo install test lint format sanitize cuda-build gpu-check clean

demo: install
	@printf '\nEnglish:          %s\n' "$(SENTENCE)"
	@line=$$(echo "$(SENTENCE)" | $(DEMO)) && printf 'The model alone:  %s\n' "$$line"
	@line=$$(echo "$(SENTENCE)" | $(DEMO) --memory examples/memory.tsv) && \
		printf 'With the memory:  %s\n' "$$line"

install: $(VENV)/.installed

# The tests expect "auto" to mean the CPU. `make gpu-check` runs those for a GPU.
# Two workers share the cores, so idle threads must not spin, and each takes whole files, whose
# tests share slow fixtures. TESTS="-n 0" runs in one process, for a debugger.
test: $(VENV)/.developing
	CUDA_VISIBLE_DEVICES= OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
		$(BIN)/python -m pytest -n 2 --dist loadfile $(TESTS)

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
# The CUDA emulator is left out: it has guards of its own, and its fibers crawl under ASan.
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
		$(BIN)/python -m pytest --capture=sys -k "not cuda" $(TESTS)

# Needs nvcc and no GPU: compiles and links the CUDA back end, and loads it beside the usual build.
cuda-build: $(VENV)/.developing
	PATH="$(BIN):$$PATH" cmake -S . -B build/cuda -G Ninja -DKNNMT_CUDA=1 \
		-DPython_EXECUTABLE=$(BIN)/python -Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
	PATH="$(BIN):$$PATH" cmake --build build/cuda --target _cuda
	$(BIN)/python -c "import knnmt; knnmt.__path__.insert(0, 'build/cuda'); \
		from knnmt import _cuda, devices; print('auto is', devices.open_device('auto', 'auto', 1).name)"

ifndef GPU_PYTHON
GPU_PYTHON := $(GPU_VENV)/bin/python
gpu-check: $(GPU_VENV)/.gpu
endif
# Needs a GPU. The first line fails without one, or the tests would fall back on the emulator.
# Told to skip cuBLAS's bfloat16 kernels, racecheck crashes in them, and otherwise it reports on them.
# So it sees every kernel, and its log is searched for ours.
gpu-check:
	$(GPU_PYTHON) -c "from knnmt.self_check import check_gpu; check_gpu()"
	$(GPU_PYTHON) -m pytest -k cuda
	compute-sanitizer --tool memcheck --error-exitcode 1 --kernel-name kns=knnmt \
		$(SANITIZED_GPU_TESTS)
	mkdir -p build
	compute-sanitizer --tool racecheck --print-limit 0 --log-file build/racecheck.log \
		$(SANITIZED_GPU_TESTS)
	grep "RACECHECK SUMMARY" build/racecheck.log
	! grep -E "access at .*knnmt|Internal" build/racecheck.log
	$(GPU_PYTHON) -m bench.gpu $(BENCH)

$(GPU_VENV)/.gpu: $(PROJECT) $(NATIVE)
	KNNMT_CUDA=1 $(MAKE) VENV=$(GPU_VENV) $(GPU_VENV)/.developing
	touch $@

clean:
	rm -rf build dist *.egg-info knnmt/*.so $(VENV)/.installed $(VENV)/.developing

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(PROJECT) $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# By name, pip adds the extras to what is installed, and does not compile it again. Most of
# their modules are never imported, so bytecode is left until one is.
$(VENV)/.developing: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-compile "$(TORCH)"
	$(BIN)/python -m pip install --quiet --no-compile "knnmt[test,lint]" "setuptools>=77" pybind11 cmake ninja
	touch $@
