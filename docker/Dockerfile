# Build from the repository's root. torch's wheels bring CUDA, and the NVIDIA container runtime brings the driver.
FROM python:3.11-slim-bookworm

# Flex attention and torch.compile build C and C++ at run time, against Python's headers, which the base image has.
# curl is for the health check.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl g++ gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# A new volume takes the owner of the folder that it covers.
RUN useradd --create-home --uid 1000 server \
    && install --directory --owner server --group server \
        /cache /cache/huggingface /cache/activation-server /cache/compiled /recordings

# The dependencies are gigabytes, so they get a layer that a change to the source or the README does not rebuild.
WORKDIR /src
COPY constraints.txt pyproject.toml ./
RUN touch README.md \
    && python -m pip install --no-cache-dir --constraint constraints.txt pip \
    && python -m pip install --no-cache-dir --constraint constraints.txt --only-deps ".[ray]"

COPY README.md ./
COPY client client
COPY server server
RUN python -m pip install --no-cache-dir --no-deps .
COPY --chmod=755 docker/healthcheck.sh /usr/local/bin/healthcheck
COPY --chmod=755 docker/keep-running.sh /usr/local/bin/keep-running
COPY --chmod=755 docker/require-gpu.sh /usr/local/bin/require-gpu

# XDG_CACHE_HOME puts the models in /cache/huggingface, and state_dir's default at /cache/activation-server.
ENV XDG_CACHE_HOME=/cache \
    TORCHINDUCTOR_CACHE_DIR=/cache/compiled/inductor \
    TRITON_HOME=/cache/compiled \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER server
WORKDIR /workspace
EXPOSE 50051

# The start period covers a long download. It ends at the first success.
HEALTHCHECK --interval=10s --timeout=15s --retries=3 --start-period=2h CMD ["healthcheck"]
ENTRYPOINT ["activation-server"]
CMD ["serve", "--host", "0.0.0.0"]
