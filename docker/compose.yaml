# Builds a model, serves it, and under `--profile load` runs Locust. See docs/deploying.md.
name: slipway

x-slipway: &slipway
  image: slipway-cpu
  pull_policy: never
  # Reaps the processes that a restarted Triton leaves.
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Every tensor reaches a model through /dev/shm, of which Docker's default is 64 MB.
  shm_size: 1gb

services:
  build:
    <<: *slipway
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command:
      - build
      - ${SLIPWAY_SOURCE:-sentence-transformers/all-MiniLM-L6-v2}
      - --name=${SLIPWAY_MODEL:-minilm}
    environment: [HF_TOKEN]
    volumes: ["models:/models", "cache:/cache"]
    healthcheck: {disable: true}

  serve:
    <<: *slipway
    depends_on:
      build: {condition: service_completed_successfully}
    ports: ["127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]
    volumes: ["models:/models:ro"]
    read_only: true
    tmpfs: [/tmp]
    restart: unless-stopped
    # Open requests get 15 s.
    stop_grace_period: 25s

  locust:
    <<: *slipway
    profiles: [load]
    depends_on:
      serve: {condition: service_healthy}
    entrypoint: [locust]
    command:
      - --locustfile=examples/locustfile.py
      - --host=serve:8001
      - --model=${SLIPWAY_MODEL:-minilm}
    ports: ["127.0.0.1:8089:8089"]
    healthcheck: {disable: true}

volumes:
  models:
  cache:
