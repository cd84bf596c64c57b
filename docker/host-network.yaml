# Puts the server in the host's network namespace, so that trainers on the host get shared memory,
# and so that trainers can reach every shard's port.
# docker compose -f compose.yaml -f docker/host-network.yaml up activation-server

services:
  activation-server:
    network_mode: host
    ports: !reset []
    command: &command >-
      serve ${ACTIVATION_CONFIG:-}
      --host ${ACTIVATION_HOST:-127.0.0.1} --port ${ACTIVATION_PORT:-50051}
      ${ACTIVATION_DATA_PORT:+--data-port} ${ACTIVATION_DATA_PORT:-} ${ACTIVATION_ARGS:-}
    environment: &environment
      - HEALTH_ADDRESS=${ACTIVATION_HOST:-127.0.0.1}:${ACTIVATION_PORT:-50051}

  activation-server-cpu:
    network_mode: host
    ports: !reset []
    command: *command
    environment: *environment
