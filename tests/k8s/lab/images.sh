#!/bin/bash
# images.sh PYTHON CHECKOUT: a pause image, and one that runs disagg, built with no registry.
set -eu; . "$(dirname "$0")/env.sh"; I=$K/img; rm -rf $I; mkdir -p $I/{pause,base/rootfs}; cd $I
B="buildah --root $I/store --runroot $I/run --storage-driver vfs"; export BUILDAH_ISOLATION=chroot TMPDIR=$I
echo '#include <signal.h>
#include <unistd.h>
static void q(int s){_exit(0);} int main(){signal(SIGTERM,q);signal(SIGINT,q);signal(SIGCHLD,SIG_IGN);for(;;)pause();}' | gcc -Os -static -xc - -o pause/pause
printf 'FROM scratch\nCOPY pause /pause\nUSER 65535\nENTRYPOINT ["/pause"]\n' > pause/Dockerfile
# The Pods' Python, its packages and this checkout are the host's, mounted read-only.
R=base/rootfs; mkdir -p $R/etc; for d in bin lib lib64; do ln -s usr/$d $R/$d; done
printf 'FROM scratch\nCOPY rootfs /\nENV PYTHONPATH=%s USER=disagg\nUSER 1000\nENTRYPOINT ["%s", "-m", "disagg"]\n' "$2" "$1" > base/Dockerfile
for n in pause base; do
  inns $B bud -q --pull-never -t localhost/$n:1 $n
  $B push -q localhost/$n:1 docker-archive:$I/$n.tar:localhost/$n:1
done; ls -lh $I/*.tar
