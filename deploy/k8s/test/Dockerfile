# A program's image as docs/kubernetes.md makes one: the rankmesh image and one more binary.
ARG RANKMESH_IMAGE=rankmesh:dev
FROM $RANKMESH_IMAGE
ARG TARGETARCH
COPY $TARGETARCH/ /usr/local/bin/
ENTRYPOINT ["ml-allreduce"]
