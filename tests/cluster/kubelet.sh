#!/usr/bin/env bash
# Makes a test host a Kubernetes node: kubelet.sh FOLDER IMAGE.tar [KUBELET FLAG]...
# Run only inside that host's namespaces, since it mounts over system folders.
set -euo pipefail
folder=$1 image=$2
shift 2

mount -t tmpfs none /run
for name in lib log; do
  mkdir "$folder/$name"
  mount --bind "$folder/$name" "/var/$name"
done

# A kubelet insists on some kernel settings that no namespace covers. It gets to see the values
# that it wants, and cannot write the real ones.
mount --bind -o ro /proc/sys/kernel /proc/sys/kernel
mount --bind -o ro /proc/sys/vm /proc/sys/vm
pretend() {
  echo "$2" >"$folder/${1##*/}"
  mount --bind "$folder/${1##*/}" "/proc/sys/$1"
}
pretend vm/overcommit_memory 1
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
mount --make-rshared /

containerd --config "$folder/containerd.toml" &
until [[ -S /run/containerd/containerd.sock ]]; do sleep 0.1; done
ctr --namespace k8s.io images import "$image"
exec kubelet --config "$folder/kubelet.json" "$@"
