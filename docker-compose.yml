# The three services, for the default model. Only the gateway is published, and only on loopback.
name: paradraft

x-service: &service
  build: .
  volumes: [models:/models]
  restart: unless-stopped

services:
  drafter:
    <<: *service
    command: [drafter, --host=0.0.0.0, --port=50052]

  verifier:
    <<: *service
    command: [verifier, --host=0.0.0.0, --port=50051, "--drafter-address=drafter:50052"]

  gateway:
    <<: *service
    command: [gateway, --host=0.0.0.0, --port=8000, "--verifier-address=verifier:50051"]
    environment: [PARADRAFT_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import httpx; httpx.get("http://127.0.0.1:8000/ready").raise_for_status()
      interval: 5s
      start_period: 5m

volumes:
  models:
