#!/bin/sh
# One task for each GPU. Options on sbatch's command line take the place of those below.
#   sbatch examples/clusters/slurm.sbatch -m shunter train --mesh data=2,fsdp=8 --out runs/first
#SBATCH --job-name=shunter
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --time=24:00:00
# SIGTERM five minutes before the limit, so that the run saves its step and the next job carries on from it.
#SBATCH --signal=TERM@300

exec srun --kill-on-bad-exit --label python "$@"
