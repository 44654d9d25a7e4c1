#!/bin/bash
# One rank for each GPU, under Open MPI. Run it on the first of the hosts, with paths that all of them share.
#   HOSTS=node0:8,node1:8 examples/clusters/mpirun.sh -m shunter train --mesh data=2,fsdp=8 --out runs/first
: "${HOSTS:?Set HOSTS to NAME:GPUS,NAME:GPUS,...}"

# mpirun passes SIGTERM on and kills the ranks a second later, before they have saved. SIGUSR1 it only passes
# on. So it runs with the signals to stop blocked, this script sends it SIGUSR1 in their place, and a shell
# around each rank turns that back into SIGTERM.
blocked='import os, signal as s, sys
s.pthread_sigmask(s.SIG_BLOCK, [s.SIGTERM, s.SIGINT, s.SIGHUP])
os.execvp(sys.argv[1], sys.argv[1:])'
finish='while [ -n "$(jobs -r)" ]; do wait $!; done; wait $!'
rank='trap "" USR1; python "$@" & trap "kill $!" USR1 TERM; '$finish

# Open MPI would bind each rank to one core, and JAX needs several.
python -c "$blocked" mpirun --host "$HOSTS" --bind-to none --tag-output \
  -x PATH -x SHUNTER_COORDINATOR="${HOSTS%%:*}:${PORT:-29400}" bash -c "$rank" rank "$@" &
trap 'kill -USR1 $!' TERM HUP USR1 USR2
# After a second Ctrl-C the ranks die of SIGALRM, which mpirun passes on too.
trap 'kill -USR1 $!; trap "kill -ALRM $!" INT' INT
eval "$finish"
