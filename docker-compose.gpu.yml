# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build --abort-on-container-failure

x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  prepare: *gpu
  server: *gpu
  client: *gpu
  attacker: *gpu
  scorer: *gpu
