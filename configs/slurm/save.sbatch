#!/bin/bash
# Runs `jaxfeed save` as a job array, with a part for each task. The flags are passed on.
#
#   sbatch configs/slurm/save.sbatch --config=configs/shards.py \
#       --config.data=s3://your-bucket/web --output=s3://your-bucket/web-tokens
#
# For another number of parts, put --array=0-LAST before this file's name. If tasks fail, submit
# the whole array again: finished shards are kept. This script has not run on a cluster.
#
#SBATCH --job-name=jaxfeed-save
#SBATCH --array=0-63
#SBATCH --cpus-per-task=4
#SBATCH --mem=4G
#SBATCH --requeue

set -euo pipefail
exec jaxfeed save --part="$SLURM_ARRAY_TASK_ID" --parts="$SLURM_ARRAY_TASK_COUNT" \
    --threads="${SLURM_CPUS_PER_TASK:-1}" "$@"
