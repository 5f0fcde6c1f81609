# The CUDA version is torch's in requirements.txt. `devel`, since vLLM, Triton and DeepSpeed compile kernels at run time.
ARG BASE=nvidia/cuda:13.0.3-devel-ubuntu24.04
FROM ${BASE}

# KubeRay's probes use wget. Ubuntu drops superseded versions, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential ca-certificates python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH
WORKDIR /opt/flowbal

COPY requirements.txt .
RUN python3 -m venv "$VIRTUAL_ENV" \
    && pip install --no-cache-dir uv==0.14.0 \
    && uv pip install --no-cache --compile-bytecode --requirements requirements.txt

COPY . .
RUN uv pip install --no-cache --compile-bytecode --no-deps . && uv pip check

# Ubuntu's own first user.
USER 1000:1000
ENV HOME=/home/ubuntu RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
WORKDIR /home/ubuntu
# Without this file, a Ray head asks the clouds' metadata servers where it is.
RUN echo '{}' > ray_bootstrap_config.yaml

CMD ["flowbal", "--help"]
