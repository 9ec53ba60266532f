# The only Triton that pip can install runs on no later release.
PYTHON ?= python3.12
BIN := .venv/bin
PEERS := benchmarks/.work/peers
GENERATORS := benchmarks/.work/generators
INFINITY := benchmarks/.work/infinity
PIP_INSTALL := -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test check test-gpu bench bench-tensor bench-decide bench-ocr bench-generate bench-music bench-gpu bench-wide bench-faults soak clean

setup: .venv/installed

demo: setup
	$(BIN)/slipway build --name minilm
	$(BIN)/python examples/semantic_search.py

# One thread a worker. PyTorch's would spin while they wait for the core that the other holds.
test: check
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 15

# On a machine with an NVIDIA card. The two builds of ONNX Runtime cannot be installed together.
test-gpu: setup
	$(BIN)/python -c 'import sys; from slipway_backend import gpu; gpu.devices() or sys.exit("No NVIDIA GPU is visible.")'
	$(BIN)/python -m pip uninstall --quiet --yes onnxruntime
	$(BIN)/python -m pip install --quiet 'numpy<2' onnxruntime-gpu 'tensorrt>=10.5,<12'
	$(BIN)/pytest -m gpu -rs

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup $(PEERS)/installed
	$(BIN)/python benchmarks/embed.py --peer-python $(PEERS)/bin/python $(ARGS)

bench-tensor: setup $(PEERS)/installed
	$(BIN)/python benchmarks/tensor.py --peer-python $(PEERS)/bin/python $(ARGS)

bench-decide: setup $(PEERS)/installed
	$(BIN)/python benchmarks/decide.py --peer-python $(PEERS)/bin/python $(ARGS)

bench-ocr: setup $(PEERS)/installed
	$(BIN)/python benchmarks/ocr.py --peer-python $(PEERS)/bin/python $(ARGS)

bench-generate: setup $(GENERATORS)/installed
	$(BIN)/python benchmarks/generate.py --peer-python $(GENERATORS)/bin/python $(ARGS)

bench-music: setup
	$(BIN)/python benchmarks/music.py $(ARGS)

bench-wide: setup $(PEERS)/installed $(GENERATORS)/installed $(INFINITY)/installed
	$(BIN)/python benchmarks/wide.py $(ARGS)

bench-faults: setup
	$(BIN)/python benchmarks/faults.py $(ARGS)

soak: setup
	$(BIN)/python benchmarks/soak.py $(or $(REPO),model_repository) $(ARGS)

bench-gpu: setup
	$(BIN)/python benchmarks/gpu.py $(ARGS)

clean:
	rm -rf .venv benchmarks/.work

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null || { \
	  echo "The embedded Triton needs Python 3.12. Install it, as with 'pyenv install 3.12', or pass PYTHON=PATH."; exit 1; }
	$(PYTHON) -m venv --clear --upgrade-deps .venv
	@echo "Installing PyTorch, Triton and the engines into .venv. This takes a few minutes."
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	@touch $@

$(PEERS)/installed: constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python $(PIP_INSTALL) sentence-transformers onnxscript onnxruntime openvino scikit-image gliner2 rapidocr
	@touch $@

# Apart from the other peers, since openvino-genai needs its own release of OpenVINO.
$(GENERATORS)/installed:
	$(PYTHON) -m venv $(GENERATORS)
	$(GENERATORS)/bin/python -m pip install --quiet "$$(grep '^torch==' constraints.txt)" openvino-genai optimum-intel nncf gguf
	$(GENERATORS)/bin/python -m pip uninstall --quiet --yes torchvision  # unused, and may not match torch
	CMAKE_BUILD_PARALLEL_LEVEL=2 CMAKE_ARGS='-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF' $(GENERATORS)/bin/python -m pip install --quiet --no-binary llama-cpp-python llama-cpp-python
	@touch $@

# Its own requirements let in releases of these three that it fails on.
$(INFINITY)/installed:
	$(PYTHON) -m venv $(INFINITY)
	$(INFINITY)/bin/python -m pip install --quiet 'infinity-emb[server,torch,optimum]' 'torch<2.9' 'transformers<4.49' 'click<8.2'
	@touch $@
