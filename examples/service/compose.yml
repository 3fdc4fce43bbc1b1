# The service, Redis, Prometheus and Grafana: `docker compose up`, then open http://127.0.0.1:3000.
# This file has not been run. The tests run the service and Prometheus without containers.
services:
  service:
    build:
      context: ../..
      dockerfile_inline: |
        FROM python:3.15-slim
        COPY pyproject.toml README.md LICENSE /src/
        COPY reasoning_guard /src/reasoning_guard
        RUN pip install --no-cache-dir "/src[cli,redis]" gunicorn
        USER nobody
    working_dir: /service
    command: reasoning-guard run -- gunicorn --bind 0.0.0.0:8000
    environment:
      USE_REAL_API: ${USE_REAL_API:-}
      OPENAI_API_KEY: ${OPENAI_API_KEY:-}
      REASONING_GUARD_STORE: redis://redis:6379/0
    volumes:
      - .:/service:ro
    ports:
      - 127.0.0.1:8000:8000
    depends_on: [redis]

  redis:
    image: redis:7
    command: redis-server --appendonly yes --maxmemory-policy noeviction

  prometheus:
    image: prom/prometheus
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../reasoning_guard/telemetry/grafana/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports:
      - 127.0.0.1:9090:9090

  grafana:
    image: grafana/grafana
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/dashboard.json
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/datasources.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/dashboards.yml:ro
      - ../../reasoning_guard/telemetry/grafana/dashboard.json:/etc/dashboards/dashboard.json:ro
    ports:
      - 127.0.0.1:3000:3000
