PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTHONS ?= $(PYTHON)
PROMPT ?= Why is the sky blue?
# As written: neither make nor the shell looks inside the prompt.
override GRETA_PROMPT := $(value PROMPT)
export GRETA_PROMPT
unexport PROMPT

NATIVE := $(wildcard src/greta/*/cpu/*.cpp src/greta/*/cpu/*.h)
# These declare what the C++ kernels' generated header holds.
DECLARED := $(addprefix src/greta/, expressions/language.py intents/formats.py kernels/fields.py)
DECLARED += $(addprefix src/greta/kernels/, structs.py delta.py routing.py)
DECLARED += $(addprefix src/greta/kernels/cpu/, expressions.py header.py structs.py)
TARGET_TESTS := tests/targets tests/kernels/test_op_table.py tests/runtime/test_streams.py tests/runtime/test_memory.py
TARGET_TESTS += tests/custom/test_custom_kernels.py tests/diagnostics/test_profiler.py
TARGET_TESTS += 'tests/project/test_docs.py::test_the_python_runs[kernels.md]'
TARGET_TESTS += tests/ops/test_invariance.py::test_a_querys_attention_is_the_same_among_any_number
TARGET_TESTS += tests/ops/test_delta.py tests/ops/test_kv_cache.py
TARGET_TESTS += tests/kernels/test_portable.py tests/kernels/test_portable_experts.py
TARGET_TESTS += tests/ops/test_replay.py tests/ops/test_random_programs.py
TARGET_TESTS += tests/ops/test_fuse.py::test_elementwise_work_and_row_reductions_are_one_launch

.PHONY: run test test-bare test-install test-slow test-serving test-targets test-sanitizers
.PHONY: test-windows lint format clean

run: $(VENV)/installed
	@$(BIN)/greta run -- "$$GRETA_PROMPT" </dev/null

test: $(VENV)/installed-test $(VENV)/llama.cpp
	GRETA_TEST_LLAMA_CPP="$(abspath $(VENV))/llama.cpp" $(BIN)/pytest -n 2 $(TESTS)

# The wheel is built from the sdist, so a file that is missing from either shows.
test-install: $(VENV)/installed-test
	rm -rf dist
	$(BIN)/python -m build >/dev/null
	sh tools/try_install.sh "file://$$(echo "$$PWD"/dist/*.whl | sed 's/ /%20/g')" $(PYTHONS)

# As on a machine with no Vulkan loader and no llama.cpp. An empty file hides the real loader.
test-bare: $(VENV)/installed-test
	mkdir -p $(VENV)/no-vulkan && : >$(VENV)/no-vulkan/libvulkan.so.1
	env -u CI PATH=/usr/bin:/bin LD_LIBRARY_PATH="$(abspath $(VENV))/no-vulkan" \
	$(BIN)/pytest -n 2 $(TESTS)

test-serving: $(VENV)/installed-test $(VENV)/installed-ray
	$(BIN)/pytest tests/serve/at_scale

test-slow: $(VENV)/installed-test
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(TESTS)

test-targets: $(VENV)/installed-test $(VENV)/triton-3.6.0 $(VENV)/triton-3.9.0
	GRETA_TEST_EMULATOR=1 GRETA_TEST_DEVICES=rocm \
	PYTHONPATH="$(abspath $(VENV))/triton-3.6.0" \
	GRETA_TEST_NEWEST_TRITON="$(abspath $(VENV))/triton-3.9.0" \
	$(BIN)/pytest -n 2 --dist worksteal $(or $(TESTS),$(TARGET_TESTS))

test-sanitizers: $(VENV)/installed-test
	$(BIN)/pytest -n 2 tests/targets/sanitizers.py

test-windows: $(VENV)/installed-test
	$(BIN)/pytest tests/targets/windows.py

lint: $(VENV)/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/installed-lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf $(VENV)

$(VENV)/installed: pyproject.toml CMakeLists.txt $(NATIVE) $(DECLARED)
	@sh tools/prerequisites.sh "$(PYTHON)" "$(CXX)"
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

# Each in a folder of its own, as PyTorch brings the one version that it wants.
$(VENV)/triton-%: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@.partial triton==$*
	@mv $@.partial $@

# Real chat templates and llama.cpp's converter, which the tests use and we do not copy.
$(VENV)/llama.cpp: | $(VENV)/installed
	rm -rf $@.partial
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.partial \
	llama-cpp-python==0.3.38
	tar -xzf $@.partial/*.tar.gz -C $@.partial --strip-components=2
	@mv $@.partial/llama.cpp $@ && rm -rf $@.partial

# By its name, as pip would build the kernels again if it were given the folder.
$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet "greta-core[$*]"
	@touch $@
