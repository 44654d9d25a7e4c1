#!/bin/sh
# One rank for each GPU, under Open MPI. Run it on the first of the hosts, with paths that all of them share.
#   HOSTS=node0:8,node1:8 examples/clusters/mpirun.sh -m shunter train --mesh data=2,fsdp=8 --out runs/first
set -eu
: "${HOSTS:?Set HOSTS to NAME:GPUS,NAME:GPUS,...}"

# Open MPI would bind each rank to one core, and JAX needs several.
exec mpirun --host "$HOSTS" --bind-to none --tag-output \
  -x PATH -x SHUNTER_COORDINATOR="${HOSTS%%:*}:${PORT:-29400}" python "$@"
