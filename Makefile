PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SDK_VENV := .venv-sdk
HOROVOD_VENV := .venv-horovod
TORCHAO := .venv-torchao
TRITON := .venv-triton
OPTIMUM := $(SDK_VENV)/optimum

.PHONY: setup train test test-quick check-quick test-network test-torchao test-triton differential bench lint docs pictures wheel test-sdk-stack test-diagnose test-kills test-pipelines test-templates test-presets test-architectures test-horovod test-optimum clean

# Without a C++ compiler everything else still works, so that is not an error.
setup: $(VENV)/.installed
	@if command -v $(firstword $(CXX)) > /dev/null; then $(MAKE) --silent -C ops; \
	else echo "No C++ compiler ($(CXX)): the custom ops are not built."; fi

# torch goes first, so that no other package's range pulls in a different build.
$(VENV)/.installed: requirements.txt setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^torch==' requirements.txt)
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

train: setup
	$(BIN)/python train.py $(ARGS)

# The Hub's client and pip are told to stay offline, so a test that needs them fails here until it is marked `network`.
OFFLINE_PYTEST = HF_HUB_OFFLINE=1 PIP_NO_INDEX=1 $(BIN)/pytest --numprocesses 2 --dist worksteal
test: setup
	$(OFFLINE_PYTEST) $(ARGS)

QUICK = $(foreach each,$(shell grep ^tests/ tests/quick.txt),'$(each)')
test-quick: setup
	$(OFFLINE_PYTEST) $(QUICK) $(ARGS)

check-quick: setup
	PYTHONPATH=tests $(BIN)/pytest -p packages_called $(QUICK)

test-network: setup
	$(BIN)/pytest -m network $(ARGS)

# In a folder of its own, since transformers imports it wherever it is installed, which takes seconds.
$(TORCHAO)/.installed: $(VENV)/.installed
	rm -rf $(TORCHAO)
	$(BIN)/pip install --quiet --no-deps --target $(TORCHAO) torchao==0.18.0
	touch $@

test-torchao: setup $(TORCHAO)/.installed
	PYTHONPATH=$(CURDIR)/$(TORCHAO) $(BIN)/pytest -k torchao tests/numerics/test_formats.py tests/assembly/test_formats_in_runs.py $(ARGS)

# The version that torch's CUDA build pins. In a folder of its own, so that the other tests run without it.
$(TRITON)/.installed: $(VENV)/.installed
	rm -rf $(TRITON)
	$(BIN)/pip install --quiet --no-deps --target $(TRITON) triton==3.7.1
	touch $@

# Two processes, since Triton chooses between interpreting and compiling as it is imported.
TRITON_PYTEST = PYTHONPATH=$(CURDIR)/$(TRITON) $(BIN)/pytest -m triton
test-triton: setup $(TRITON)/.installed
	TRITON_INTERPRET=1 $(TRITON_PYTEST) tests/numerics/test_triton_rounding.py $(ARGS)
	TRITON_INTERPRET=0 $(TRITON_PYTEST) tests/numerics/test_triton_compiled.py $(ARGS)

# COUNT random models against eager PyTorch, with seeds from SEED on.
COUNT ?= 1000
SEED ?= 0
differential: setup
	PYTHONPATH=tests $(BIN)/python tests/differential/long_run.py $(COUNT) $(SEED)

# On an idle machine. ARGS go to the first, as in ARGS="--workloads cnn-16 --threads 4".
# BANKING77 is a folder with its train.csv and test.csv, and AGAINST another checkout to race, such as the last release.
bench: setup $(TORCHAO)/.installed
	$(BIN)/python -m benchmarks.training $(if $(AGAINST),--against "$(AGAINST)") $(ARGS)
	$(BIN)/python -m benchmarks.banking77 $(if $(BANKING77),"$(BANKING77)")
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.kernels
	PYTHONPATH=$(TORCHAO) $(BIN)/python -m benchmarks.formats
	$(BIN)/python -m benchmarks.startup

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site, in site/. A broken link, or a page that is not in mkdocs.yml, fails the build.
docs: setup
	$(BIN)/mkdocs build --strict

# Runs the README's first command and the tutorial at full size, and draws docs/pictures/ from those runs.
pictures: setup
	OMP_NUM_THREADS=1 $(BIN)/python docs/tools/pictures.py

# The versions that Graphcore's SDK is tied to, without the SDK itself. Needs micromamba.
$(SDK_VENV)/.installed:
	rm -rf $(SDK_VENV)
	micromamba create --quiet --yes --prefix ./$(SDK_VENV) --channel conda-forge python=3.8 'pytorch=2.0.*=cpu*' 'numpy<2' pip
	$(SDK_VENV)/bin/pip install --quiet 'pytorch-lightning==2.0.*' transformers==4.46.3 peft==0.13.2 pyarrow==17.0.0 scikit-learn==1.3.2 \
		pytest pytest-xdist
	touch $@

# conda-forge builds Horovod for no newer torch, and for no older Python. Its MPICH brings mpirun.
$(HOROVOD_VENV)/.installed:
	rm -rf $(HOROVOD_VENV)
	micromamba create --quiet --yes --prefix ./$(HOROVOD_VENV) --override-channels --channel conda-forge \
		python=3.9 horovod=0.28.1 mpich 'pytorch=2.1.*=cpu*' 'numpy<2' pip
	$(HOROVOD_VENV)/bin/pip install --quiet 'pytorch-lightning==2.0.*' pytest
	touch $@

wheel: setup
	rm -rf build dist
	$(BIN)/python -m build --wheel . > /dev/null

# The tests run on the installed wheel: from another folder, the checkout is not importable.
test-sdk-stack: wheel $(SDK_VENV)/.installed
	$(SDK_VENV)/bin/pip uninstall --quiet --yes ipu-core
	$(SDK_VENV)/bin/pip install --quiet dist/*.whl
	cd dist && HF_HUB_OFFLINE=1 ../$(SDK_VENV)/bin/pytest --numprocesses 2 --dist worksteal -p no:cacheprovider ../tests --ignore ../tests/checkout $(ARGS)

# In a folder of its own, since it needs an older Transformers than the other tests do.
$(OPTIMUM)/.installed: tests/programs/optimum-graphcore.txt $(SDK_VENV)/.installed
	rm -rf $(OPTIMUM)
	$(SDK_VENV)/bin/pip install --quiet --no-deps --target $(OPTIMUM) --requirement $<
	touch $@

test-optimum: wheel $(OPTIMUM)/.installed
	$(SDK_VENV)/bin/pip uninstall --quiet --yes ipu-core
	$(SDK_VENV)/bin/pip install --quiet dist/*.whl
	cd dist && PYTHONPATH=$(CURDIR)/$(OPTIMUM) HF_HUB_OFFLINE=1 ../$(SDK_VENV)/bin/pytest -p no:cacheprovider -m long ../tests/programs $(ARGS)

test-architectures: setup
	$(MAKE) test ARGS="-m long tests/models/test_architectures.py tests/planner"

test-diagnose: setup
	$(MAKE) test ARGS="-m long tests/diagnosis"

test-kills: setup
	$(MAKE) test ARGS="-m long tests/lightning_code tests/training/test_controls.py tests/processes/test_*_in_processes.py"

test-pipelines: setup
	$(MAKE) test ARGS="-m long tests/processes/test_stage_processes.py"

test-templates: setup
	$(MAKE) test ARGS="-m long tests/checkout tests/cli"

test-presets: setup
	$(MAKE) test ARGS="-m long -k 'every_trainer or tf_weighted'"
	$(MAKE) test-sdk-stack ARGS="-m long -k every_trainer"

test-horovod: wheel $(HOROVOD_VENV)/.installed
	$(HOROVOD_VENV)/bin/pip uninstall --quiet --yes ipu-core
	$(HOROVOD_VENV)/bin/pip install --quiet dist/*.whl 'numpy<2'
	cd dist && ../$(HOROVOD_VENV)/bin/pytest -p no:cacheprovider ../tests/processes/test_real_horovod.py $(ARGS)

clean:
	rm -rf $(VENV) $(TORCHAO) $(TRITON) $(SDK_VENV) $(HOROVOD_VENV) build dist site ops/build *.egg-info
