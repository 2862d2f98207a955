# docker build --tag paradraft:cpu .
# docker build --tag paradraft:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.12-slim AS cpu

# Triton and FlashInfer compile kernels at run time, so this one keeps its compilers and headers.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM ${DEVICE} AS build
ARG DEVICE
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install uv && python3 -m venv /opt/paradraft
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/root/.cache/uv \
    if [ "$DEVICE" = cuda ]; then set -- ".[vllm]"; else set -- --torch-backend=cpu .; fi \
    && /opt/uv/bin/uv pip install --python /opt/paradraft --link-mode copy --compile-bytecode \
        "$@" "ray[default]"
# An install succeeds without the C kernels, and would then be slow.
RUN /opt/paradraft/bin/python -c "from paradraft.kernels.cpu.library import load_library; assert load_library()"

FROM ${DEVICE}
# KubeRay probes with wget, and starts Ray in a login shell, which resets PATH.
# Ray asks the clouds' metadata services about its host unless it finds a bootstrap config.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini wget \
    && rm -rf /var/lib/apt/lists/* \
    && echo 'export PATH=/opt/paradraft/bin:/usr/local/cuda/bin:$PATH' > /etc/profile.d/paradraft.sh \
    && useradd --uid 10001 --user-group --create-home paradraft \
    && echo '{}' > /home/paradraft/ray_bootstrap_config.yaml \
    && install --directory --owner paradraft --group paradraft /models
COPY --from=build /opt/paradraft /opt/paradraft
USER 10001
WORKDIR /home/paradraft
ENV PATH=/opt/paradraft/bin:$PATH HF_HOME=/models RAY_USAGE_STATS_ENABLED=0
# Compiled kernels lie with the models, since a pod's home does not outlast it.
ENV TRITON_HOME=/models/kernels FLASHINFER_WORKSPACE_BASE=/models/kernels \
    VLLM_CACHE_ROOT=/models/kernels/vllm
EXPOSE 8000
# tini reaps what a killed worker leaves behind.
ENTRYPOINT ["tini", "--", "paradraft"]
CMD ["serve", "--host=0.0.0.0"]
