# rankmesh and ml-allreduce on an empty image, for linux/amd64 and linux/arm64.
#
# `docker build .` compiles them in the Go image. deploy/build-image compiles them
# with the local Go and builds the stage "prebuilt", and so pulls nothing.
ARG GO_IMAGE=docker.io/library/golang:1.26

FROM scratch AS base
LABEL org.opencontainers.image.title="rankmesh" \
      org.opencontainers.image.description="MPI's collectives for Go programs on Kubernetes"
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["rankmesh"]
CMD ["serve"]

FROM base AS prebuilt
ARG TARGETARCH
COPY $TARGETARCH/ /usr/local/bin/

FROM --platform=$BUILDPLATFORM $GO_IMAGE AS compiled
WORKDIR /src
COPY go.mod go.sum ./
RUN ["go", "mod", "download"]
COPY . .
ARG TARGETARCH
ENV CGO_ENABLED=0 GOOS=linux GOARCH=$TARGETARCH
RUN ["go", "build", "-trimpath", "-ldflags=-s -w", "-o", "/out/", "./cmd/rankmesh", "./examples/ml-allreduce"]

FROM base
COPY --from=compiled /out/ /usr/local/bin/
