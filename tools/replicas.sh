#!/usr/bin/env bash
# Starts two replicas of `vkinfer serve` behind the smg router, all on loopback. Ctrl-C ends all three.
#
#     pip install smg
#     tools/replicas.sh -m model.gguf [MORE FLAGS OF vkinfer serve]
#
# The router listens on $PORT, by default 8080, and the next three ports are taken too. $DEVICES, such as "0 1", gives
# each replica a card of its own. $VKINFER names the program.
set -euo pipefail

vkinfer=${VKINFER:-vkinfer}
port=${PORT:-8080}
read -r -a devices <<<"${DEVICES:-}"
for program in "$vkinfer" smg curl; do
    command -v "$program" >/dev/null || { echo "error: $program is missing; install it" >&2 && exit 1; }
done

started=()
urls=()
trap 'kill ${started[@]+"${started[@]}"} 2>/dev/null; wait' EXIT

for replica in 0 1; do
    replica_port=$((port + 1 + replica))
    urls+=("http://127.0.0.1:$replica_port")
    "$vkinfer" serve "$@" ${devices[replica]:+--device "${devices[replica]}"} --host 127.0.0.1 --port $replica_port >/dev/null &
    started+=($!)
    # One at a time, so that each plans with the memory that the other has left.
    until curl --silent --fail --noproxy '*' --output /dev/null "${urls[replica]}/health"; do
        kill -0 $! 2>/dev/null || exit 1
        sleep 0.2
    done
done

smg launch --host 127.0.0.1 --port "$port" --prometheus-host 127.0.0.1 --prometheus-port $((port + 3)) \
    --disable-tokenizer-autoload --policy cache_aware --worker-urls "${urls[@]}" >&2 &
started+=($!)
echo "export OPENAI_BASE_URL=http://127.0.0.1:$port/v1"
wait $!
