# The last stage serves a package, and `--target compiler` makes one. See docs/guides/deployment.md.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS install
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/ltserve/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY constraints.txt .
# PyPI's torch brings gigabytes of CUDA. Only torch comes from the other index; what it needs comes with the rest.
RUN python3 -m venv /opt/ltserve \
    && pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
COPY . .
RUN pip install -c constraints.txt .

# A package fits only the torch and the C and C++ libraries that it was built with, so both targets start from here.
FROM ${BASE} AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /tmp --shell /usr/sbin/nologin ltserve \
    && install -d -o 10001 -g 10001 /data
COPY --from=install /opt/ltserve /opt/ltserve
# All else may be read-only. Native code is loaded from the cache, so /tmp must not be mounted noexec.
ENV PATH=/opt/ltserve/bin:$PATH HOME=/tmp LT_CACHE_DIR=/tmp/ltserve

FROM runtime AS compiler
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001
WORKDIR /models
ENTRYPOINT ["tini", "--", "lt-compile"]

FROM runtime AS server
# A number, since Kubernetes cannot tell that a name is not root.
USER 10001:10001
ENV LT_HOST=0.0.0.0
EXPOSE 8000 50051
# As PID 1, lt-serve would be deaf to SIGTERM until its handlers are set, and would reap no orphans.
ENTRYPOINT ["tini", "--", "lt-serve"]
CMD ["/models/model.pt2"]
