PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-gpu lint
setup: .venv/installed

# torch comes first and by itself, so that nothing else pulls in another release of it.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Uses the torch of the python3 on PATH, since that is the one that matches the machine's driver.
test-gpu:
	@if ! $(PYTHON) -c "import torch; assert torch.cuda.is_available()" 2>/dev/null; then \
		echo "skipped: $(PYTHON) has no torch that sees a CUDA GPU"; \
	else \
		$(PYTHON) -m venv --system-site-packages .venv-gpu && \
		$(PYTHON) -c "import site; print(*site.getsitepackages(), sep='\n')" \
			> "$$(echo .venv-gpu/lib/*/site-packages)/outer.pth" && \
		.venv-gpu/bin/python -m pip install --quiet --editable . pytest pytest-timeout && \
		.venv-gpu/bin/python -m pytest tests/gpu; \
	fi

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile
