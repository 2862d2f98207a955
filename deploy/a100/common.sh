# What the three configurations share. Each sets its model and drafters, and then sources this.
set -euo pipefail

VLLM=${VLLM:-vllm}  # a stock release, on the path or by its full name
PORT=${PORT:-8000}
LOADS=${LOADS:-1 2 4 8 16 32 64}
URL=http://127.0.0.1:$PORT
NAME=$(basename "$0" .sh)
ENGINE=(--tensor-parallel-size "$GPUS" --max-model-len 16384 --max-num-seqs 128)
OURS=(paradraft serve "$MODEL" --engine vllm "${ENGINE[@]}")

# Usage: measure LABEL COMMAND...
measure() {
  local label=$1
  shift
  if curl --silent --output /dev/null "$URL"; then
    echo "Port $PORT is taken. Set PORT." >&2
    exit 2
  fi
  "$@" &
  server=$!
  until curl --silent --fail --output /dev/null "$URL/v1/models"; do
    kill -0 "$server"
    sleep 5
  done
  paradraft bench --url "$URL" --name "$label" --prompts "$prompts" --max-tokens 1024 \
    --concurrency $LOADS --results "$NAME.jsonl" --plot "$NAME.png"
  stop
}

stop() {
  if [[ -n ${server:-} ]]; then
    kill "$server" 2>/dev/null || true
    wait "$server" || true
  fi
  server=
}

# One server at a time, since each fills the GPUs. None gets prefix hits from repeated prompts.
bench() {
  local ours=("${OURS[@]}" --port "$PORT" --no-enable-prefix-caching)
  local stock=(serve "$MODEL" "${ENGINE[@]}" --host 127.0.0.1 --port "$PORT")
  stock+=(--no-enable-prefix-caching --language-model-only)
  trap stop EXIT
  measure "Paradraft, plain" "${ours[@]}" --drafter none
  measure "Paradraft, EAGLE-3" "${ours[@]}" --drafter "$EAGLE3"
  measure "Paradraft, $ALGORITHM" "${ours[@]}" --drafter "$DRAFTER"
  measure "vLLM, plain" "$VLLM" "${stock[@]}"
  measure "vLLM, EAGLE-3" "$VLLM" "${stock[@]}" --speculative-config \
    "{\"model\": \"$EAGLE3\", \"method\": \"eagle3\", \"num_speculative_tokens\": 3}"
  measure "vLLM, $ALGORITHM" "${DRAFTERS_VLLM:-$VLLM}" "${stock[@]}" --speculative-config \
    "{\"model\": \"$DRAFTER\", $METHOD, \"num_speculative_tokens\": 7}"
}

case ${1:-} in
  plan) "${OURS[@]}" --drafter "$DRAFTER" --dry-run "${@:2}" ;;
  serve) exec "${OURS[@]}" --drafter "$DRAFTER" "${@:2}" ;;
  bench)
    prompts=${2:?give a file of $WORKLOAD prompts}
    bench
    ;;
  *)
    echo "Usage: $0 plan [FLAG...] | serve [FLAG...] | bench PROMPTS" >&2
    exit 2
    ;;
esac
