# Debian's own Python, so that a rebuild picks up its security fixes.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM $BASE AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv
WORKDIR /source
ENV PATH=/opt/tools/bin:$PATH PIP_CONSTRAINT=/source/constraints.txt PIP_NO_CACHE_DIR=1
# The dependencies first, so that a change of the code does not fetch them again.
# Their tests, C++ sources and debugging symbols are left out.
COPY constraints.txt pyproject.toml ./
RUN python3 -m venv /opt/tools && pip install scikit-build-core nanobind cmake ninja \
    && python3 -m venv --without-pip /opt/gemmserve \
    && python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > /tmp/requirements.txt \
    && pip --python /opt/gemmserve/bin/python install --only-binary :all: -r /tmp/requirements.txt \
    && cd /opt/gemmserve/lib/python3*/site-packages \
    && find numpy onnx -type d \( -name tests -o -name test \) -prune -exec rm -r {} + \
    && strip --strip-debug csimdjson*.so uvloop/*.so yaml/*.so && rm -f simdjson/simdjson.cpp simdjson/simdjson.h
COPY . .
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /tmp/wheel . \
    && pip --python /opt/gemmserve/bin/python install --no-deps /tmp/wheel/*.whl

FROM python
# NVIDIA's container runtime mounts this library, but older versions omit the loader's entry for it.
RUN mkdir -p /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd \
    && useradd --uid 10001 --user-group --home-dir /data --no-create-home gemmserve \
    && install -d -o gemmserve -g gemmserve /data
COPY --from=build /opt/gemmserve /opt/gemmserve
# All that is ever written goes under /data: the store, drivers' caches, and copies from a bucket.
ENV PATH=/opt/gemmserve/bin:$PATH HOME=/data TMPDIR=/data \
    GEMMSERVE_HOST=0.0.0.0 GEMMSERVE_PORT=8000 GEMMSERVE_STORE=/data/store \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=180s CMD ["python3", "-I", "-S", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', os.environ['GEMMSERVE_PORT']); c.request('GET', '/health/ready'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["gemmserve"]
CMD ["serve"]
