#!/bin/bash
# One task for each GPU. Options on sbatch's command line take the place of those below.
#   sbatch examples/clusters/slurm.sbatch -m shunter train --mesh data=2,fsdp=8 --out runs/first
#SBATCH --job-name=shunter
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --time=24:00:00
# A job that is requeued after a preemption keeps its log.
#SBATCH --open-mode=append
# SIGTERM five minutes before the limit, so that the run saves its step and the next job carries on from it.
#SBATCH --signal=TERM@300

# srun answers SIGTERM by killing its tasks. So it runs out of reach of what is sent to this script, and Slurm
# is asked to signal the tasks. It refuses if it is ending the job, and then it has signalled them itself.
setsid srun --kill-on-bad-exit --label python "$@" &
trap 'scancel --quiet --signal=TERM "$SLURM_JOB_ID" 2>/dev/null' TERM INT HUP USR1 USR2
while [ -n "$(jobs -r)" ]; do wait $!; done
wait $!
