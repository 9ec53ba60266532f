# Goes after compose.yaml. Both services get the same card, since a plan runs only on its own kind.
x-gpu: &gpu
  image: slipway-gpu
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, device_ids: ["${SLIPWAY_GPU:-0}"], capabilities: [gpu]}

services:
  build:
    <<: *gpu
    build:
      args: {DEVICE: gpu}
    command:
      - build
      - ${SLIPWAY_SOURCE:-sentence-transformers/all-MiniLM-L6-v2}
      - --name=${SLIPWAY_MODEL:-minilm}
      - --target=gpu

  serve:
    <<: *gpu

  locust:
    image: slipway-gpu
