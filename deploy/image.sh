#!/usr/bin/env bash
# Functions for the scripts that build images. They run from the repository's root.

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# Sets BUILDER, unless the caller has. A Docker client without an engine does not count.
find_builder() {
  local candidate
  for candidate in ${BUILDER:-docker podman buildah}; do
    if "$candidate" info &>/dev/null; then
      export BUILDER=$candidate
      return
    fi
  done
  die "found no working ${BUILDER:-docker, podman or buildah}: install or start one, or name it in BUILDER"
}

# build_image NAME DOCKERFILE BUILD_FLAG PACKAGE...: the build context holds the packages' programs, under ARCH/.
build_image() (
  arch=${ARCH:-$(go env GOHOSTARCH)}
  case $arch in
    amd64 | x86_64) arch=amd64 ;;
    arm64 | aarch64) arch=arm64 ;;
    *) die "ARCH is '$arch': use amd64 or arm64" ;;
  esac
  find_builder
  context=$(mktemp -d)
  trap 'rm -rf "$context"' EXIT
  umask 022 # the image's user must be able to run them
  CGO_ENABLED=0 GOOS=linux GOARCH=$arch go build -trimpath -ldflags='-s -w' -o "$context/$arch/" "${@:4}"
  "$BUILDER" build --quiet --platform "linux/$arch" --file "$2" "$3" --tag "$1" "$context" >/dev/null
  echo "built $1 for linux/$arch"
)

# save_image NAME FILE writes a docker archive.
save_image() {
  if [[ ${BUILDER##*/} == buildah ]]; then
    "$BUILDER" push --quiet "$1" "docker-archive:$2:$1"
  else
    "$BUILDER" save --output "$2" "$1"
  fi
}
