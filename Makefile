# Every target installs what it needs. Set-up writes only to standard error.

PYTHON ?= python3
CONFIG =
ARGS =
BASE =

BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --constraint constraints.txt
PROTO = proto/activation_client/v1/activations.proto
protoc = .venv-protoc/bin/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) $(PROTO)

.PHONY: help install serve demo test test-ray recipes lint proto check-proto check-wheel check-release check-image bench soak constraints
.NOTPARALLEL:  # Two pips must not write to one environment.

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

install: .venv/installed-examples  ## Put the server, and what the examples need, in .venv

# Ray is large, and only shards need it.
serve: .venv/installed-$(if $(findstring --shards,$(ARGS))$(if $(CONFIG),$(shell grep -s '^ *shards' "$(CONFIG)")),ray,server)
serve:  ## Run the demo, or CONFIG=FILE; flags go in ARGS="..."
	@exec $(BIN)/activation-server serve $(if $(CONFIG),"$(CONFIG)") $(ARGS)

demo: .venv/installed-examples  ## Train three crosscoders on one server; the trainers' flags go in ARGS="..."
	@exec $(BIN)/python examples/demo.py $(ARGS)

test: .venv/installed-test  ## Run the tests; pytest's arguments go in ARGS="..."
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-ray: .venv/installed-test .venv/installed-ray  ## Test shards on a real Ray, with no network but loopback
	$(BIN)/python -m benchmarks.isolation $(BIN)/python -m pytest tests/cluster/check_ray.py $(ARGS)

recipes: .venv/installed-recipes .venv-dictionary-learning/installed .venv-circuit-tracer/installed
recipes:  ## Test the guides, and other libraries' recipes
	$(BIN)/python -m pytest -n 2 tests/recipes/check_*.py tests/examples/check_*.py $(ARGS)

lint: .venv/installed-lint  ## Run ruff on everything and mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

proto: .venv-protoc/installed  ## Regenerate the protocol's Python code
	$(call protoc,client)

check-proto: .venv-protoc/installed  ## Fail if that code is out of date
	@rm -rf build/proto && mkdir -p build/proto
	$(call protoc,build/proto)
	@diff -ru -x __init__.py -x __pycache__ client/activation_client/v1 build/proto/activation_client/v1 \
		|| { echo "error: the generated code is out of date; run make proto" >&2; exit 1; }

check-wheel: .venv/installed-test  ## Try the wheel without extras, on the oldest libraries that it declares
	$(BIN)/python -m pytest tests/packaging/check_wheel.py $(ARGS)

check-release: .venv/installed-test  ## Check that the last release and today's code tell each other to upgrade
	$(BIN)/python -m pytest -ra tests/golden/check_release.py $(ARGS)

check-image: .venv/installed-test  ## Build the image and serve from it: with Docker, or with buildah on BASE=IMAGE
	IMAGE_BASE="$(BASE)" IMAGE_BUILD_ARGS="$(ARGS)" $(BIN)/python -m pytest -s tests/packaging/check_image.py

bench: .venv/installed-bench .venv/installed-ray  ## Run the benchmarks, with ARGS="..."
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/installed-test  ## Run the soak test, with ARGS="..."
	$(BIN)/python -m tests.soak $(ARGS)

constraints: .venv/installed-pip  ## Move every pin but torch's to the newest release that fits
	$(BIN)/python .ci/refresh_constraints.py

$(addsuffix /bin/pip,.venv .venv-protoc .venv-dictionary-learning .venv-circuit-tracer): %/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: Python 3.11 or later is needed; name one with PYTHON=")'
	@$(PYTHON) -m venv $* >&2

# The pip that comes with Python may be too old for dependency groups.
.venv/installed-pip: constraints.txt | .venv/bin/pip
	@$(INSTALL) --quiet pip >&2
	@touch $@

.venv/installed-server: pyproject.toml .venv/installed-pip
	@$(INSTALL) --editable '.[server]' >&2
	@touch $@

.venv/installed-ray: .venv/installed-server
	@$(INSTALL) --editable '.[ray]' >&2
	@touch $@

$(addprefix .venv/installed-,test lint bench examples recipes): .venv/installed-%: .venv/installed-server
	@$(INSTALL) --group $* >&2
	@touch $@

# Code from a newer generator would refuse the older protobuf that many trainers have.
# This one needs that older protobuf itself, and so has an environment of its own.
.venv-protoc/installed: Makefile | .venv-protoc/bin/pip
	@.venv-protoc/bin/python -m pip install --quiet grpcio-tools==1.62.3 >&2
	@touch $@

# Without its declared dependencies: they include torchvision, which breaks imports beside a CPU build of torch.
.venv-dictionary-learning/installed: INSTALL_THERE = $(@D)/bin/python -m pip install --quiet --constraint constraints.txt
.venv-dictionary-learning/installed: pyproject.toml constraints.txt | .venv-dictionary-learning/bin/pip
	@$(INSTALL_THERE) pip >&2
	@$(INSTALL_THERE) --editable . --group dictionary-learning >&2
	@$(INSTALL_THERE) --no-deps dictionary-learning==0.1.0 nnsight==0.3.7 >&2
	@touch $@

# It needs transformers 4. So the libraries that go with that have these versions, and all others keep their pins.
CIRCUIT_TRACER = circuit-tracer==0.5.0 datasets==5.0.1 fsspec==2026.6.0 huggingface-hub==0.36.2 nnsight==0.8.1 \
	tokenizers==0.22.2 transformer-lens==3.2.1 transformers==4.57.3
.venv-circuit-tracer/installed: Makefile constraints.txt | .venv-circuit-tracer/bin/pip
	@grep -v $(foreach pin,$(CIRCUIT_TRACER),-e '^$(firstword $(subst ==, ,$(pin)))==') constraints.txt > $(@D)/constraints.txt
	@$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt $(CIRCUIT_TRACER) >&2
	@touch $@
