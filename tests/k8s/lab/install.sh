#!/bin/bash
# What a one-node Kubernetes needs, from Debian and conda-forge.
set -eu; . "$(dirname "$0")/env.sh"
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends containerd runc containernetworking-plugins \
  iproute2 iptables conntrack buildah mmdebstrap gcc curl
[ -x $K/env/bin/prometheus ] || micromamba create -y -q -p $K/env -c conda-forge kubernetes-helm=4.2.0 kubernetes-client=1.34.3 \
  kubernetes-server=1.34.3 etcd=3.4.16 coredns=1.8.4 prometheus
