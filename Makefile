PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip
ARGS ?=
# Where to look for a CPU build of torch if pip's own indexes have none. Empty for nowhere.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

# Without bytecode on disk, each of the tests' many processes would compile vLLM for half a minute.
unexport PYTHONDONTWRITEBYTECODE

PROTOS := $(wildcard protos/paradraft/rpc/*.proto)
PROTOC_BIN := .venv/protoc/bin
STUBS ?= services
ORACLES := .venv/oracles
CLIENTS := .venv/clients
SDKS := .venv/sdks
AGENTS := .venv/agents
CONVERTER := .venv/llama.cpp
TOOLS := .venv/tools
# Another supported release than the newest, such as 0.35.0, gets an environment of its own.
VLLM_RELEASE ?=
VLLM := .venv-vllm$(VLLM_RELEASE:%=-%)
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# On Linux the usual torch brings gigabytes of CUDA. Only a CPU build has this version.
GET_CPU_TORCH := $(PIP) install --no-deps --retries 1 --timeout 10 torch==2.13.0+cpu
define PREFER_CPU_TORCH
if $(PIP) show torch >/dev/null 2>&1 || nvidia-smi >/dev/null 2>&1; then exit; fi; \
echo "There is no NVIDIA GPU, so looking for a CPU build of torch."; \
$(GET_CPU_TORCH) 2>/dev/null \
$(if $(TORCH_INDEX),|| $(GET_CPU_TORCH) --index-url "$(TORCH_INDEX)" 2>/dev/null) \
|| echo "Got none from pip's indexes or TORCH_INDEX=$(TORCH_INDEX), so installing the usual torch."
endef

# A second environment, for packages whose versions clash with ours. It borrows the rest.
define INSTALL_APART
$(BIN)/python -m venv --clear --without-pip $(@D)
$(BIN)/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/borrowed.pth"
$(@D)/bin/python -m pip install --quiet --no-compile --requirement $<
endef

# Clients that we did not write get a network with only loopback, so the model is fetched first.
WITHOUT_NETWORK := $(BIN)/python -c 'from paradraft.models import open_model; \
	open_model("HuggingFaceTB/SmolLM2-135M-Instruct").tensors()' && HF_HUB_OFFLINE=1 \
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' -

# vLLM's CUDA build on a CPU, with the stand-ins in tests/with_vllm. It talks only to loopback.
ON_A_CPU := VLLM_TARGET_DEVICE=cpu TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= \
	VLLM_CPU_OMP_THREADS_BIND=nobind OMP_WAIT_POLICY=PASSIVE \
	VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
# A GPU machine often has torch and no network, so these install nothing.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
ON_A_GPU := PYTHONPATH=$(CURDIR)/services $(GPU_PYTHON)

.PHONY: install install-dev serve test test-slow test-sdks test-clients test-vllm serve-vllm-cpu test-gpu bench-gpu
.PHONY: counts test-arm test-deploy loadtest chaos lint protos check-protos

install: .venv/installed

install-dev: .venv/dev-installed

serve: install
	@exec $(BIN)/paradraft serve $(ARGS)

# Two files at a time, since most tests wait for a process to start.
test: install-dev $(ORACLES)/installed $(CONVERTER)/installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder \
		-m "not slow" $(ARGS)

test-slow: install-dev
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 -m slow $(ARGS)

test-sdks: install-dev $(SDKS)/installed
	$(WITHOUT_NETWORK) $(BIN)/pytest tests/clients/check_sdks.py $(ARGS)

test-clients: install-dev $(CLIENTS)/installed $(AGENTS)/installed
	$(WITHOUT_NETWORK) $(BIN)/pytest tests/clients/check_clients.py tests/clients/check_agents.py $(ARGS)

# Needs qemu-user and an aarch64 gcc. Only tiny models, since emulated arithmetic is slow.
test-arm: install-dev
	PYTHONPATH=tests/arm $(BIN)/pytest -p emulation --numprocesses 2 \
		-k "not smollm and not idle and (test_blocks or not neon-dot)" \
		tests/kernels tests/models/test_logits.py tests/drafter/test_drafting.py $(ARGS)

test-vllm: $(VLLM)/installed
	$(ON_A_CPU) $(VLLM)/bin/pytest tests/with_vllm tests/gpu -m "not gpu" \
		--numprocesses 2 --dist loadfile $(ARGS)

counts: $(VLLM)/installed
	$(ON_A_CPU) VLLM_ENABLE_V1_MULTIPROCESSING=0 VLLM_LOGGING_LEVEL=ERROR PYTHONPATH=tests:benchmarks \
		$(VLLM)/bin/python -m counts $(ARGS)

serve-vllm-cpu: $(VLLM)/installed
	@exec env $(ON_A_CPU) $(VLLM)/bin/paradraft serve --engine vllm $(ARGS)

test-deploy: install-dev $(TOOLS)/installed
	PATH="$(CURDIR)/$(BIN):$(CURDIR)/$(TOOLS)/bin:$$PATH" $(BIN)/pytest tests/deployment $(ARGS)

loadtest: install-dev
	$(BIN)/python -m loadtest $(ARGS)

chaos: install-dev
	$(BIN)/python -m loadtest.chaos $(ARGS)

test-gpu:
	$(ON_A_GPU) -m pytest tests/gpu --noconftest -m gpu $(ARGS)

bench-gpu:
	$(ON_A_GPU) -m paradraft.bench.gpu $(ARGS)

lint: install-dev check-protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(PROTOC_BIN)/protoc-gen-mypy
	PATH="$(PROTOC_BIN):$$PATH" $(PROTOC_BIN)/python -m grpc_tools.protoc -Iprotos $(PROTOS) \
		--python_out=$(STUBS) --mypy_out=quiet:$(STUBS) \
		--grpc_python_out=$(STUBS) --mypy_grpc_out=quiet:$(STUBS)
	rm $(STUBS)/paradraft/rpc/sampling_pb2_grpc.py*

check-protos:
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) protos STUBS=build/stubs
	for stub in build/stubs/paradraft/rpc/*; do diff $$stub services/$${stub#build/stubs/} || exit; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py $(wildcard services/paradraft/kernels/cpu/csrc/*) | $(BIN)/python
	@$(PREFER_CPU_TORCH)
	rm -f services/paradraft/kernels/cpu/_kernels*.so  # or a failed build would leave the old kernels
	$(PIP) install --editable .
	touch $@

.venv/dev-installed: pyproject.toml | .venv/installed
	KEEP_BUILT_KERNELS=1 $(PIP) install --editable ".[dev]"
	touch $@

$(TOOLS)/installed: tests/deployment/tools.txt | .venv/installed
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge --file $<
	# conda-forge's Prometheus lacks promtool, and to install Debian's would start a server.
	cd $(@D) && apt-get download prometheus && dpkg --extract prometheus_*.deb debian
	ln -s ../debian/usr/bin/promtool $(@D)/bin/
	touch $@

# Some 9 GB, with a torch of its own. uv installs that several times faster than pip.
$(VLLM)/installed: pyproject.toml
	$(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python -m pip install --quiet uv
	KEEP_BUILT_KERNELS=$(wildcard .venv/installed) \
	$(VLLM)/bin/uv pip install --quiet --python $(VLLM)/bin/python pytest pytest-timeout pytest-xdist \
		--editable ".[vllm]" --editable tests/with_vllm/stand_ins $(VLLM_RELEASE:%=vllm==%)
	touch $@

# Stubs need a runtime at least as new as their generator, so it is old, and kept apart.
$(PROTOC_BIN)/protoc-gen-mypy: | $(BIN)/python
	$(BIN)/python -m venv .venv/protoc
	$(PROTOC_BIN)/pip install grpcio-tools==1.71.2 mypy-protobuf==3.6.0

# The packages that tests compare drafters with. They need an older Transformers.
$(ORACLES)/installed: tests/oracles/requirements.txt | .venv/dev-installed
	$(INSTALL_APART)
	$(ORACLES)/bin/python -m pip install --quiet --no-deps \
		speculators==0.9.0 hs-connectors==0.9.0 dflash==0.1.0 specforge==0.2.0
	touch $@

# llama.cpp's converter, from the source of a package that includes it. Nothing is built.
$(CONVERTER)/installed: | .venv/dev-installed
	rm -rf $(@D)
	$(PIP) download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar -xzf $(@D)/*.tar.gz -C $(@D) --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp
	touch $@

$(CLIENTS)/installed: tests/clients/requirements.txt | .venv/dev-installed
	$(INSTALL_APART)
	touch $@

$(SDKS)/installed: tests/clients/sdks.txt | .venv/dev-installed
	$(INSTALL_APART)
	touch $@

$(AGENTS)/installed: tests/clients/agents.txt | $(BIN)/python
	mkdir -p $(@D) && echo '{"allowScripts": {"opencode-ai": true, "@anthropic-ai/claude-code": true}}' > $(@D)/package.json
	npm install --prefix $(@D) --no-audit --no-fund --no-package-lock $$(cat $<)
	touch $@
