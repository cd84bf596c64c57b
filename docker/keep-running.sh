#!/bin/sh
# Runs its arguments, and runs them again whenever they crash after a long run.
#
# Docker counts a container's restarts over its whole life, so its own limit would make some crash final. That limit
# is left for what a restart does not mend: a quick failure, or an error in the config or the data (status 1 or 2).
stopping=
trap 'stopping=1; kill -TERM "$server" 2>/dev/null' TERM INT
while [ -z "$stopping" ]; do
    began=$(date +%s)
    "$@" &
    server=$!
    wait "$server"
    status=$?
    if [ -n "$stopping" ]; then
        wait "$server" # The signal ended the first wait.
        exit
    fi
    if [ "$status" -le 2 ] || [ $(($(date +%s) - began)) -lt "${LONG_RUN_SECONDS:-600}" ]; then
        exit "$status"
    fi
    echo "The server crashed with status $status. Starting it again." >&2
done
