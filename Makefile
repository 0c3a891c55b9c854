PYTHON ?= $(if $(shell command -v python3.15),python3.15,python3)
# Resolved before .venv goes on the path, where it would find that environment's own Python.
BASE_PYTHON := $(or $(shell command -v $(PYTHON)),$(PYTHON))
PRINT_IDENTITY := -c 'import sys; print(sys.version_info[:2], sys.base_prefix)'
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: report setup test test-cluster bench bench-release

report: setup
	snakemake --cores 4 results/ex2.2.22/report.html

setup:
	@$(BASE_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and \
		"sca needs Python 3.15 or newer, and %s is %s. Name another: make setup PYTHON=/path/to/python3.15" \
		% (sys.executable, sys.version.split()[0]))'
	@test "$$(.venv/bin/python $(PRINT_IDENTITY) 2>/dev/null)" = "$$($(BASE_PYTHON) $(PRINT_IDENTITY))" \
		|| { echo "Making .venv with $(BASE_PYTHON)"; $(BASE_PYTHON) -m venv --clear .venv; }
	@$(MAKE) --no-print-directory --silent .venv/.installed

.venv/.installed: pyproject.toml envs/sca.yaml
	@echo "Installing the pinned libraries into .venv"
	sed -n 's/^ *- \(.*==.*\)/\1/p' envs/sca.yaml > .venv/requirements.txt
	.venv/bin/pip install --quiet --requirement .venv/requirements.txt --editable ".[test,hf]"
	touch $@

# The tests start hundreds of Python processes, which should not each compile the package.
test: export PYTHONDONTWRITEBYTECODE =
test: setup
	ruff check .
	ruff format --check .
	mypy
	snakefmt --check Snakefile rules profiles
	snakemake --lint
	pytest --numprocesses auto --maxprocesses 8 --dist loadgroup

test-cluster: setup
	tests/with-slurm.sh pytest -m cluster

bench: setup
	python benchmarks/bench.py $(ONLY)

bench-release: setup
	python benchmarks/release.py $(ONLY)
