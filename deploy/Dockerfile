# From the repository's root:
#
#   docker build --file deploy/Dockerfile --tag lockstep .
#   docker run --gpus all --network host --shm-size 1g --ulimit memlock=-1 \
#     --volume /models:/models:ro lockstep serve --model-path /models/DeepSeek-V2-Lite-Chat
#
# This image has not been built.
ARG CUDA=13.0.1

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
WORKDIR /source
COPY scripts/packages.txt scripts/
RUN apt-get update && grep -v '^#' scripts/packages.txt | DEBIAN_FRONTEND=noninteractive \
    xargs apt-get install -y --no-install-recommends dpkg-dev file
COPY . .
RUN cmake --preset cuda -DLOCKSTEP_TESTS=OFF && cmake --build --preset cuda --target lockstep && \
    cpack --config build-cuda/CPackConfig.cmake -G DEB -B /packages

FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
RUN --mount=from=build,source=/packages,target=/packages \
    apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    /packages/*.deb ibverbs-providers && rm -rf /var/lib/apt/lists/*
EXPOSE 30000
ENTRYPOINT ["lockstep"]
