#!/bin/bash
# images.sh CHECKOUT RELEASE_CHECKOUT [BUILD_ARG...]: a pause image and each checkout's, built with no registry. Layers are kept.
set -eu; . "$(dirname "$0")/env.sh"; checkout=$(realpath "$1") released=$(realpath "$2"); shift 2
I=$K/img; mkdir -p $I/{pause,base}; cd $I; rm -f ./*.tar
B="buildah --root $I/store --runroot $I/run --storage-driver overlay"; export BUILDAH_ISOLATION=chroot TMPDIR=$I
build() { local name=$1; shift; $B bud --layers --pull-never -t localhost/$name:1 "$@"; }

echo '#include <signal.h>
#include <unistd.h>
static void q(int s){_exit(0);} int main(){signal(SIGTERM,q);signal(SIGINT,q);signal(SIGCHLD,SIG_IGN);for(;;)pause();}' | gcc -Os -static -xc - -o pause/pause
printf 'FROM scratch\nCOPY pause /pause\nUSER 65535\nENTRYPOINT ["/pause"]\n' > pause/Dockerfile
build pause -q pause

# Debian's least system stands for its slim image. pip there gets this machine's settings, and the files that they name.
[ -f base/root.tar ] || { mmdebstrap --quiet --variant=minbase bookworm base/partial.tar; mv base/{partial,root}.tar; }
printf 'FROM scratch\nADD root.tar /\n' > base/Dockerfile; flags=()
for name in ${!PIP_@}; do
  value=${!name}
  if [ -e "$value" ]; then flags+=(--volume "$value:/host/$name:ro"); value=/host/$name; fi
  echo "ENV $name=\"$value\"" >> base/Dockerfile
done
build base -q base

for argument in BASE=localhost/base:1 "$@"; do flags+=(--build-arg "$argument"); done
build disagg "${flags[@]}" "$checkout"
build released "${flags[@]}" "$released"
for name in pause disagg released; do $B push -q localhost/$name:1 docker-archive:$I/$name.tar:localhost/$name:1; done
$B rmi --prune >/dev/null; ls -lh $I/*.tar
