# docs/deployment.md explains the arguments. Both images must be Debian or Ubuntu of one release, with Python 3.11+.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
ARG BUILD_IMAGE=${BASE_IMAGE}

FROM ${BUILD_IMAGE} AS tools
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates g++ python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/tools
WORKDIR /src

# The slow stage. It reads none of Forerun's code, and its cache outlives a change to the other pins.
FROM tools AS llama
ARG BACKEND=cpu
ARG CPU_TARGET=portable
ARG CMAKE_ARGS=
COPY constraints.txt scripts/llama_wheel.py ./
RUN --mount=type=cache,id=forerun-wheels,target=/var/cache/wheels \
    mkdir /out \
    && wheel=$(XDG_CACHE_HOME=/var/cache/wheels /opt/tools/bin/python llama_wheel.py constraints.txt \
        --backend "$BACKEND" --cpu-target "$CPU_TARGET" --features /out/cpu-features) \
    && cp "$wheel" /out/

FROM llama AS package
COPY . ./
RUN python3 -m venv --without-pip /opt/forerun \
    && /opt/tools/bin/pip --python /opt/forerun/bin/python install --no-cache-dir --constraint constraints.txt /out/*.whl . \
    && install --mode=644 /out/cpu-features /opt/forerun/ \
    && install --mode=755 scripts/docker-entrypoint.sh /opt/forerun/bin/entrypoint

FROM ${BASE_IMAGE}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /data --no-create-home forerun \
    && install --directory --owner=forerun --group=forerun /data
COPY --from=package /opt/forerun /opt/forerun
ENV PATH=/opt/forerun/bin:$PATH \
    XDG_CACHE_HOME=/data \
    LLAMA_ARG_CACHE_DIR=/data/prompt-cache \
    LLAMA_ARG_HOST=0.0.0.0
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8080
# The first start downloads the model, and /health answers 503 until it is loaded.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.getenv('LLAMA_ARG_PORT') or 8080)); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["entrypoint"]
