#!/bin/sh
# One rank for each GPU of this machine, started again up to three times if one fails or stalls.
#   examples/clusters/one_node.sh -m shunter train --mesh fsdp=-1 --out runs/first
exec python -m shunter launch --restarts 3 --stall 300 "$@"
