# From the repository's root:
#
#   docker build --file deploy/Dockerfile --tag lockstep .
#   docker run --gpus all --network host --shm-size 1g --ulimit memlock=-1 \
#     --volume /models:/models:ro lockstep serve --model-path /models/DeepSeek-V2-Lite-Chat
#
# This image has never been built: only its text is checked by the tests.
ARG CUDA=13.0.1
# Not every tag of NVIDIA's images holds NCCL, so both stages install it, in one version.
ARG NCCL=2.28.3-1+cuda13.0

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
ARG NCCL
# Ampere and Ada, Hopper, and the data centre's Blackwell. Fewer build sooner.
ARG ARCHITECTURES="80;90;100"
WORKDIR /source
COPY scripts/packages.txt scripts/
RUN apt-get update && grep -v '^#' scripts/packages.txt | DEBIAN_FRONTEND=noninteractive \
    xargs apt-get install -y --no-install-recommends --allow-change-held-packages \
    --allow-downgrades dpkg-dev file python3-venv "libnccl2=$NCCL" "libnccl-dev=$NCCL"
COPY . .
RUN scripts/install-cutlass
RUN cmake --preset cuda -DLOCKSTEP_TESTS=OFF "-DCMAKE_CUDA_ARCHITECTURES=$ARCHITECTURES" && \
    cmake --build --preset cuda --target lockstep && \
    cpack --config build-cuda/CPackConfig.cmake -G DEB -B /packages

FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
ARG NCCL
RUN --mount=from=build,source=/packages,target=/packages \
    apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    --allow-change-held-packages --allow-downgrades /packages/*.deb "libnccl2=$NCCL" \
    ibverbs-providers && rm -rf /var/lib/apt/lists/*
# A library that does not load fails the build here, and not the first pod.
RUN lockstep --version | grep 'NCCL'
EXPOSE 30000
ENTRYPOINT ["lockstep"]
