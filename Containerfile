# podman build -t spyre-gateway .                                  the gateway alone
# podman build -t spyre-gateway-all-in-one --target all-in-one .   with vLLM for Spyre

# Any image with Python 3.11 or later as `python3`.
ARG BASE=registry.access.redhat.com/ubi9/python-312-minimal:latest
# It must have BASE's Python at the same path. If it does not, give it as BASE too.
ARG ENGINE_BASE=registry.redhat.io/rhaii/vllm-spyre-rhel9:3.5.0

FROM ${BASE} AS build
USER 0
COPY . /src
# Only wheels, so that no compiler is needed, and none is missed on Power.
RUN python3 -I -m venv /tmp/pip \
 && python3 -I -m venv --without-pip /opt/spyre-gateway \
 && /tmp/pip/bin/python -I -m pip --python /opt/spyre-gateway/bin/python install \
      --no-cache-dir --only-binary :all: --constraint /src/constraints.txt /src \
 && install -D -m 755 /src/deploy/image/spyre-gateway /out/usr/local/bin/spyre-gateway \
 && install -D -m 644 /src/LICENSE /out/licenses/spyre-gateway/LICENSE \
 && mkdir /out/opt \
 && mv /opt/spyre-gateway /out/opt/

FROM ${ENGINE_BASE} AS all-in-one
USER 0
COPY --from=build /out/ /
RUN install -d -o 1001 -g 0 -m 770 /var/lib/spyre-gateway \
 && /opt/spyre-gateway/bin/python -I -c 'import gateway.app'
ENV SPYRE_GATEWAY_CONFIG=/etc/spyre-gateway/gateway.yaml \
    GATEWAY_STATE_DIR=/var/lib/spyre-gateway \
    HF_HUB_OFFLINE=1
USER 1001:0
EXPOSE 8080 9090
ENTRYPOINT ["/usr/local/bin/spyre-gateway"]
CMD ["serve"]

FROM ${BASE} AS gateway
USER 0
COPY --from=build /out/ /
# OpenShift runs it as an arbitrary user of group 0.
RUN install -d -o 1001 -g 0 -m 770 /var/lib/spyre-gateway
ENV SPYRE_GATEWAY_CONFIG=/etc/spyre-gateway/gateway.yaml \
    GATEWAY_STATE_DIR=/var/lib/spyre-gateway
USER 1001:0
EXPOSE 8080 9090
ENTRYPOINT ["/usr/local/bin/spyre-gateway"]
CMD ["serve"]
