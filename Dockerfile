# The default target carries the plugin releases, so a node needs no network. `--target minimal` carries only the
# five plugins that flannel's config needs, and `--target slim` none.
# Every stage runs on the platform that is being built, so nothing here names an architecture.
# scripts/release makes the same three images without a container engine, and tests/system/release compares them.

# Any image with cargo, a C compiler and a static C library.
ARG BUILDER=rust:1.95-bookworm

FROM ${BUILDER} AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY scripts/build-static scripts/
COPY data data
COPY src src
RUN binary=$(scripts/build-static) && mkdir /out && cp "$binary" /out/cni-installer
COPY LICENSE ./
COPY scripts/notices scripts/
COPY packaging/notices packaging/notices
# Where the C library is not Debian's glibc: a file in the builder with its notices.
ARG CNI_LIBC_NOTICE=""
RUN scripts/notices --to /out/notices

FROM scratch AS slim
LABEL org.opencontainers.image.title="cni-installer" \
      org.opencontainers.image.description="Installs a node's CNI plugins and network config safely, and keeps them repaired" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /out/cni-installer /usr/bin/cni-installer
COPY --from=build /out/notices /usr/share/doc/cni-installer
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/cni-installer"]
CMD ["--help"]

FROM build AS archives
# Each is the setting of that name. An empty one leaves the binary's default.
ARG MIRROR=""
ARG PLUGINS_VERSION=""
ARG PLUGINS_SHA256=""
ARG FLANNEL_VERSION=""
ARG FLANNEL_SHA256=""
# The text of a settings file, for its [source.NAME] tables. Build arguments show in the build's cache, so no secrets.
ARG SETTINGS=""
ENV CNI_INSTALLER_CONFIG=/out/settings.toml \
    CNI_INSTALLER_PLUGINS_VERSION="$PLUGINS_VERSION" CNI_INSTALLER_PLUGINS_SHA256="$PLUGINS_SHA256" \
    CNI_INSTALLER_FLANNEL_VERSION="$FLANNEL_VERSION" CNI_INSTALLER_FLANNEL_SHA256="$FLANNEL_SHA256"
RUN printf '%s\n' "$SETTINGS" >/out/settings.toml && \
    CNI_INSTALLER_MIRROR="$MIRROR" /out/cni-installer fetch --to /out/archives
COPY scripts/plugin-notices scripts/

FROM archives AS few-plugins
ARG ONLY="bridge,host-local,loopback,portmap,flannel"
RUN /out/cni-installer fetch --unpacked --mirror /out/archives --only "$ONLY" --to /out/mirror && \
    scripts/plugin-notices /out/archives /out/mirror /out/plugin-notices

FROM slim AS minimal
COPY --from=few-plugins /out/mirror /usr/share/cni-installer/mirror
COPY --from=few-plugins /out/plugin-notices /usr/share/doc/cni-installer

FROM archives AS all-plugins
RUN /out/cni-installer fetch --unpacked --mirror /out/archives --to /out/mirror && \
    scripts/plugin-notices /out/archives /out/mirror /out/plugin-notices

FROM slim AS bundled
COPY --from=all-plugins /out/mirror /usr/share/cni-installer/mirror
COPY --from=all-plugins /out/plugin-notices /usr/share/doc/cni-installer
