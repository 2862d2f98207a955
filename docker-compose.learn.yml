# Adds --learn to docker-compose.yml. Every command at the top of that file then learns:
# export COMPOSE_FILE=docker-compose.yml:docker-compose.learn.yml
# The volume `learning` holds users' prompts. See docs/guides/learning.md.

x-learns: &learns
  volumes: [learning:/learning]
  depends_on:
    volume-owner: {condition: service_completed_successfully}

x-limits: &limits
  PARADRAFT_LEARN_MAX_DISK:
  PARADRAFT_LEARN_MAX_AGE:

services:
  # A new volume belongs to root, and the services run as 10001.
  volume-owner:
    image: busybox:1.37.0
    command: [chown, "10001:10001", /learning]
    volumes: [learning:/learning]
    network_mode: none
    read_only: true
    cap_drop: [ALL]
    cap_add: [CHOWN]
    security_opt: ["no-new-privileges:true"]

  drafter:
    <<: *learns  # it loads each new version from there

  verifier:
    <<: *learns
    environment:
      <<: *limits
      PARADRAFT_LEARN: &folder /learning/cpu

  gateway:
    <<: *learns
    environment: {PARADRAFT_LEARN: *folder}

  # It shares the verifier's cores, so it trains only while that is idle.
  trainer:
    <<: *learns
    extends: {file: docker-compose.yml, service: drafter}
    command: [trainer, --host=127.0.0.1, --port=50053, "--verifier-address=verifier:50051"]
    environment: {PARADRAFT_LEARN: *folder}
    oom_score_adj: 500  # when memory runs out, requests come first
    healthcheck:
      test: [CMD, paradraft, probe, trainer, "127.0.0.1:50053"]

  gpu:
    <<: *learns
    environment:
      <<: *limits
      PARADRAFT_LEARN: /learning/gpu  # a folder belongs to one model
      PARADRAFT_LEARN_DEVICE:

volumes:
  learning:
