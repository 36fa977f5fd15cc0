# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu|cuda|rocm|vllm -t qmm .
#
# Each image is built on the base that it runs on, because conda-forge picks its compiler's glibc and
# its libraries to suit the system that installs them.
ARG BASE_IMAGE=docker.io/library/debian:12-slim
ARG MICROMAMBA_IMAGE=docker.io/mambaorg/micromamba:2
ARG CUDA_IMAGE=docker.io/nvidia/cuda:13.0.0-devel-ubuntu24.04
# The complete image has hipBLASLt, which qmm-bench compares with.
ARG ROCM_IMAGE=docker.io/rocm/dev-ubuntu-24.04:7.0-complete
ARG VLLM_IMAGE=docker.io/vllm/vllm-openai:v0.36.0

FROM ${MICROMAMBA_IMAGE} AS micromamba
FROM ${CUDA_IMAGE} AS cuda-toolkit

FROM ${BASE_IMAGE} AS sources
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY --from=micromamba /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY . /src

FROM sources AS build-cpu
ARG QMM_COMMIT
RUN /src/deploy/conda/build cpu

FROM sources AS build-cuda
COPY --from=cuda-toolkit /usr/local/cuda/ /usr/local/cuda/
ENV PATH=/usr/local/cuda/bin:$PATH
ARG QMM_COMMIT
RUN /src/deploy/conda/build cuda

FROM ${ROCM_IMAGE} AS build-rocm
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY . /src
ARG QMM_COMMIT
ARG CMAKE_FLAGS
RUN /src/deploy/conda/build hip $CMAKE_FLAGS

FROM ${VLLM_IMAGE} AS build-vllm
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY . /src
ARG QMM_COMMIT
RUN /src/deploy/conda/build cpu -DQMM_CUDA=OFF

# vLLM with the Python client, which holds its plugin. The plugin reads a quantized checkpoint with
# the `qmm` program. vLLM's image provides user 2000.
FROM ${VLLM_IMAGE} AS vllm
COPY --from=build-vllm /opt/qmm /opt/qmm
RUN --mount=type=bind,source=deploy,target=/mnt /mnt/check-links /opt/qmm
RUN --mount=type=bind,source=client/python,target=/mnt,rw uv pip install --system --no-cache /mnt
ENV PATH=$PATH:/opt/qmm/bin
USER 2000:0
WORKDIR /home/vllm

# The images name their back end, so that one without its GPU fails and does not run slowly.
FROM ${ROCM_IMAGE} AS rocm
COPY --from=build-rocm /opt/qmm /opt/qmm
RUN --mount=type=bind,source=deploy,target=/mnt /mnt/check-links /opt/qmm
COPY deploy/healthcheck /opt/qmm/bin/qmm-healthcheck
ENV PATH=/opt/qmm/bin:$PATH
USER 65532:65532
EXPOSE 50051 9090
HEALTHCHECK --interval=10s --start-period=5m CMD ["qmm-healthcheck"]
ENTRYPOINT ["qmm-server", "--backend=hip", "--metrics_listen=0.0.0.0:9090"]
CMD ["--listen=0.0.0.0:50051"]

FROM ${BASE_IMAGE} AS runtime
COPY deploy/healthcheck /usr/local/bin/qmm-healthcheck
ENV PATH=/opt/qmm/bin:/usr/local/bin:/usr/bin:/bin
USER 65532:65532
EXPOSE 50051 9090
HEALTHCHECK --interval=10s --start-period=5m CMD ["qmm-healthcheck"]

# The back end holds the CUDA runtime, and NVIDIA's container toolkit mounts the driver.
FROM runtime AS cuda
COPY --from=build-cuda /opt/qmm /opt/qmm
RUN --mount=type=bind,source=deploy,target=/mnt /mnt/check-links /opt/qmm
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 CUDA_CACHE_PATH=/tmp/cuda-cache
ENTRYPOINT ["qmm-server", "--backend=cuda", "--metrics_listen=0.0.0.0:9090"]
CMD ["--listen=0.0.0.0:50051"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/qmm /opt/qmm
RUN --mount=type=bind,source=deploy,target=/mnt /mnt/check-links /opt/qmm
ENTRYPOINT ["qmm-server", "--backend=cpu", "--metrics_listen=0.0.0.0:9090"]
CMD ["--listen=0.0.0.0:50051"]
