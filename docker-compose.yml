# docker compose up                         the default model on the CPU, as three services
# docker compose --profile monitoring up    with Prometheus and Grafana
# docker compose up gpu                     Qwen3-8B on two GPUs, in place of the three
# docker compose up gpu prometheus grafana
# To learn from traffic, add docker-compose.learn.yml.
# Ports are published on loopback only. See docs/guides/deploying.md.
name: paradraft

x-service: &service
  build: .
  volumes: [models:/models]
  restart: unless-stopped
  stop_grace_period: 40s  # longer than the drain
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: &environment
    PARADRAFT_WORKER_TOKEN: ${PARADRAFT_WORKER_TOKEN:?set it to the output of openssl rand -hex 32}
    PARADRAFT_LOG_FORMAT:
    HF_TOKEN:

x-gateway: &gateway
  <<: *service
  environment:
    <<: *environment
    PARADRAFT_API_KEY:
    PARADRAFT_ADMIN_KEY:
  ports: ["127.0.0.1:8000:8000"]
  healthcheck: &healthcheck
    test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8000/ready"]
    interval: 15s
    timeout: 20s
    start_period: 30m

services:
  drafter:
    <<: *service
    command: [drafter, --host=0.0.0.0, --port=50052]
    healthcheck:
      <<: *healthcheck
      test: [CMD, paradraft, probe, drafter, "127.0.0.1:50052"]

  verifier:
    <<: *service
    command: [verifier, --host=0.0.0.0, --port=50051, "--drafter-address=drafter:50052"]
    depends_on: [drafter]
    healthcheck:
      <<: *healthcheck
      test: [CMD, paradraft, probe, verifier, "127.0.0.1:50051"]

  gateway:
    <<: *gateway
    command:
      - gateway
      - --host=0.0.0.0
      - --port=8000
      - --verifier-address=verifier:50051
      - --allowed-hosts=gateway
    depends_on: [verifier]  # so that it drains before its workers stop

  gpu:
    <<: *gateway
    profiles: [gpu]
    build: {context: ., args: {DEVICE: cuda}}
    command:
      - serve
      - Qwen/Qwen3-8B
      - --drafter=RedHatAI/Qwen3-8B-speculator.peagle
      - --engine=vllm
      - --transport=nccl
      - --drafter-device=cuda:1
      - --max-model-len=16384
      - --max-num-seqs=128
      - --host=0.0.0.0
      - --port=8000
      - --allowed-hosts=gateway
    shm_size: 8gb
    networks:
      default: {aliases: [gateway]}  # the name that Prometheus scrapes
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 2, capabilities: [gpu]}]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:  # it can only be viewed, so it needs no account and has no password
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./deploy/monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro

volumes:
  models:
  metrics:
