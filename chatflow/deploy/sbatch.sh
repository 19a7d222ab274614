export RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1
# Other users can reach these nodes, so each start of the job has a token of its own.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
unset RAY_ADDRESS

request='' head='' workers='' run=''
scratch=$(mktemp -d)

is_running() { kill -0 "$1" 2>/dev/null; }

# Ends this job's own processes by their ids, since other jobs may have Ray nodes on the same machines.
end_processes() {
  local deadline=$((SECONDS + 10))
  kill -KILL "$run" 2>/dev/null || true
  kill -TERM "$head" 2>/dev/null || true
  # The workers follow their head.
  while { is_running "$head" || is_running "$workers"; } && ((SECONDS < deadline)); do sleep 0.1 || true; done
  kill -KILL "$head" 2>/dev/null || true
  kill -TERM "$workers" 2>/dev/null || true
  wait
  run='' workers='' head=''
  rm -rf "$scratch"
}

trap end_processes EXIT
trap 'exit 143' TERM
trap 'request=${request:-requeue}' USR1  # Slurm sends it before the time limit
trap 'request=stop' USR2                 # scancel --batch --signal=USR2 JOB

# The head has no devices. It runs the driver and the op workers, beside the first node's ranks.
"$python" -P -m chatflow.runtime.ray.node --object-store-gib="$head_store_gib" head "$scratch/address" &
head=$!
until [[ -e $scratch/address ]]; do
  is_running "$head" || { echo "error: Ray's head did not start" >&2; exit 1; }
  sleep 0.1 || true
done
address=$(<"$scratch/address")

srun --nodes="${#nodes[@]}" --ntasks="${#nodes[@]}" --ntasks-per-node=1 \
  --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 --export=ALL \
  "$python" -P -m chatflow.runtime.ray.node --object-store-gib="$worker_store_gib" worker "$address" "${nodes[@]}" &
workers=$!

RAY_ADDRESS=$address "$python" -P -m chatflow run "${arguments[@]}" &
run=$!

asked_at=''
while is_running "$run"; do
  if [[ $request && ! $asked_at ]]; then
    asked_at=$SECONDS
    kill -TERM "$run" 2>/dev/null || true  # once: a second signal would stop it without a checkpoint
  elif [[ $request == requeue ]] && ((SECONDS - asked_at > save_seconds * 9 / 10)); then
    echo "warning: the run did not save in time, and will resume from its last checkpoint; raise --save-seconds" >&2
    kill -KILL "$run" 2>/dev/null || true
  elif ! is_running "$head" || ! is_running "$workers"; then
    echo "error: a Ray node has ended" >&2
    kill -KILL "$run" 2>/dev/null || true
  fi
  sleep 0.2 || true
done
status=0
wait "$run" || status=$?
run=''
end_processes

# Status 0 is a finished run, and 2 a refused one.
if [[ $request == requeue ]] && ((status != 0 && status != 2)); then
  if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
    echo "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "The job is not requeued, as --max-requeues is $max_requeues. Submit it again to go on." >&2
  fi
fi
exit "$status"
