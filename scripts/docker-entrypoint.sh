#!/bin/sh
# The image's entry point. Arguments that start with a flag are `forerun serve`'s.
set -eu

# llama.cpp would die of an illegal instruction, with no word of why.
missing=
for feature in $(cat /opt/forerun/cpu-features); do
  grep -qw "$feature" /proc/cpuinfo || missing="$missing $feature"
done
if [ -n "$missing" ]; then
  echo "forerun: this image needs CPU instructions that this machine lacks:$missing." \
    "Build it on this machine with --build-arg CPU_TARGET=native." >&2
  exit 1
fi

case "${1:--}" in
  --version) ;;
  -*) set -- serve "$@" ;;
esac
exec forerun "$@"
