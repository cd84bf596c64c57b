# docker compose up activation-server       on a host with an NVIDIA GPU
# docker compose up activation-server-cpu   on any other
# docker compose up relay                   on a host of trainers, with ACTIVATION_UPSTREAM set
# docs/docker.md describes the variables.

x-server: &server
  build: &build
    context: .
    dockerfile: docker/Dockerfile
  entrypoint: [keep-running, activation-server]
  # Beyond loopback the server wants ACTIVATION_TOKEN. --published-on tells it how far its port reaches.
  command: >-
    serve ${ACTIVATION_CONFIG:-} --host 0.0.0.0 --port 50051 --published-on ${ACTIVATION_HOST:-127.0.0.1}
    ${ACTIVATION_DATA_PORT:+--data-port} ${ACTIVATION_DATA_PORT:-} ${ACTIVATION_ARGS:-}
  environment:
    - ACTIVATION_TOKEN
    - HF_TOKEN
  ports:
    # Loopback unless asked, because a port that Docker publishes gets past the host's firewall.
    - "${ACTIVATION_HOST:-127.0.0.1}:${ACTIVATION_PORT:-50051}:50051"
    # The same number on both sides, because the server tells it to trainers. If it is unset, nothing listens here.
    - "${ACTIVATION_HOST:-127.0.0.1}:${ACTIVATION_DATA_PORT:-}:${ACTIVATION_DATA_PORT:-50052}"
  volumes:
    - models:/cache/huggingface
    - state:/cache/activation-server
    - compiled:/cache/compiled
    - ${ACTIVATION_RECORDINGS:-recordings}:/recordings
    - ${ACTIVATION_DIR:-.}:/workspace:ro
  init: true # As process 1, the server would ignore a SIGTERM that came while it was still importing.
  restart: on-failure:3 # The limit is for a bad config. After a long run, keep-running restarts it with no limit.

services:
  activation-server:
    <<: *server
    entrypoint: [require-gpu, keep-running, activation-server]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  activation-server-cpu:
    <<: *server
    profiles: [cpu] # Starts only when it is named.

  relay:
    build: *build
    profiles: [relay]
    network_mode: host # So that the host's trainers get shared memory.
    entrypoint: [keep-running, activation-server]
    command: >-
      relay ${ACTIVATION_UPSTREAM:-}
      --host ${ACTIVATION_HOST:-127.0.0.1} --port ${ACTIVATION_PORT:-50051} ${ACTIVATION_ARGS:-}
    environment:
      - ACTIVATION_TOKEN
      - ACTIVATION_UPSTREAM_TOKEN
      - HEALTH_ADDRESS=${ACTIVATION_HOST:-127.0.0.1}:${ACTIVATION_PORT:-50051}
    volumes:
      - ${ACTIVATION_DIR:-.}:/workspace:ro
    init: true
    restart: on-failure:3

volumes:
  compiled:
  models:
  recordings:
  state:
