PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROMPT ?= Why is the sky blue?
# As written: neither make nor the shell looks inside the prompt.
override GRETA_PROMPT := $(value PROMPT)
export GRETA_PROMPT
unexport PROMPT

NATIVE := $(wildcard src/greta/*/cpu/*.cpp src/greta/*/cpu/*.h)

.PHONY: run test lint format clean

run: $(VENV)/installed
	@$(BIN)/greta run -- "$$GRETA_PROMPT" </dev/null

test: $(VENV)/installed-test
	$(BIN)/pytest -n 2 $(TESTS)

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

$(VENV)/installed: pyproject.toml CMakeLists.txt $(NATIVE)
	@sh tools/prerequisites.sh "$(PYTHON)" "$(CXX)"
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
