# On one machine without GPUs: a Ray cluster for jobs, and the server with its Redis.
# The keys come from the environment or from docker/.env: see docs/guides/clusters.md.
name: evalray

x-evalray: &evalray
  image: evalray:0.1.0-cpu
  pull_policy: never
  init: true
  restart: unless-stopped
  shm_size: 2gb
  cap_drop: [ALL]
  volumes: ["data:/data"]

x-node-environment: &node-environment
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?see docs/guides/clusters.md}
  EVALRAY_DEVICE: cpu
  HF_TOKEN: ${HF_TOKEN:-}

services:
  head:
    <<: *evalray
    # For all three: builds of one tag run side by side, and all but the first can fail.
    build: {context: .., dockerfile: docker/Dockerfile}
    command: >-
      ray start --block --head --port=6379 --num-cpus=0 --dashboard-host=0.0.0.0
      --object-store-memory=1000000000
    environment: *node-environment
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8265/api/gcs_healthz"]
      interval: 10s
      start_period: 60s

  worker:
    <<: *evalray
    command: ray start --block --address=head:6379 --object-store-memory=1000000000
    environment: *node-environment
    depends_on:
      head: {condition: service_healthy}

  # It starts a private Ray of its own, apart from the cluster that runs jobs.
  server:
    <<: *evalray
    command: >-
      evalray serve --model HuggingFaceTB/SmolLM2-135M-Instruct --protect example:news
      --blocklist redis://redis:6379/0 --device cpu --host 0.0.0.0 --port 8000
    environment:
      EVALRAY_API_KEY: ${EVALRAY_API_KEY:?see docs/guides/clusters.md}
      EVALRAY_ADMIN_KEY: ${EVALRAY_ADMIN_KEY:?see docs/guides/clusters.md}
      EVALRAY_REDIS_PASSWORD: ${EVALRAY_REDIS_PASSWORD:?see docs/guides/clusters.md}
      EVALRAY_CACHE: /data/cache
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8000/healthz"]
      interval: 10s
      start_period: 300s
    depends_on:
      redis: {condition: service_healthy}

  redis:
    image: redis:7.4-bookworm
    user: "999:999"
    restart: unless-stopped
    cap_drop: [ALL]
    # A write that is lost or evicted would leave a text unprotected.
    command: [
      redis-server, --appendonly, "yes", --appendfsync, always,
      --maxmemory-policy, noeviction, --requirepass, "${EVALRAY_REDIS_PASSWORD}",
    ]
    environment:
      REDISCLI_AUTH: ${EVALRAY_REDIS_PASSWORD}
    volumes: ["redis:/data"]
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 5s

volumes:
  data:
  redis:
