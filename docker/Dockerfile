# Slipway on NVIDIA's Triton. One image both builds and serves, since a TensorRT plan runs only on
# the TensorRT that made it. See docs/deploying.md.

# cpu or gpu.
ARG DEVICE=cpu
# Python 3.12 ends with 26.11. For a GPU, PyPI must have bindings for the release's TensorRT.
ARG TRITON=26.10

FROM nvcr.io/nvidia/tritonserver:${TRITON}-py3 AS base
# Triton's Python backend takes its packages from the first python3 on the PATH.
ENV PATH=/opt/slipway/venv/bin:$PATH PYTHONPATH= PIP_NO_CACHE_DIR=1
WORKDIR /opt/slipway
# Ubuntu's Python comes without ensurepip.
RUN python3.12 -m venv --without-pip venv \
    && pip --python venv/bin/python install pip
# The code comes last, so that a change to it does not install the libraries again.
COPY LICENSE README.md constraints.txt pyproject.toml ./

FROM base AS cpu
# PyPI's PyTorch would bring 4 GB of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && pip install --constraint constraints.txt '.[all]' \
    && pip uninstall --yes nvidia-pytriton

FROM base AS gpu
# The two builds of ONNX Runtime cannot be installed together. TensorRT gets only its bindings, so
# plans are built by the very libraries that Triton loads them with.
RUN pip install --constraint constraints.txt '.[all]' cuda-bindings \
    && pip uninstall --yes nvidia-pytriton onnxruntime \
    && pip install --constraint constraints.txt onnxruntime-gpu \
    && pip install --no-deps "tensorrt-cu13==${TRT_VERSION:?}" "tensorrt-cu13-bindings==$TRT_VERSION"

FROM ${DEVICE}
COPY backend backend
COPY build_scripts build_scripts
COPY client client
COPY examples examples
RUN pip install --no-deps --force-reinstall . \
    && mkdir /models /cache \
    && chown 1000:1000 /models /cache
# NVIDIA's triton-server, by number so that Kubernetes can tell that it is not root. It has no home.
USER 1000:1000
ENV HOME=/tmp XDG_CACHE_HOME=/cache SLIPWAY_REPO=/models
EXPOSE 8001 8002
HEALTHCHECK --interval=15s --timeout=15s --start-period=10m --start-interval=5s \
    CMD ["slipway", "probe", "--timeout", "10"]
ENTRYPOINT ["slipway"]
CMD ["serve", "--host", "0.0.0.0", "--metrics", "--reload"]
