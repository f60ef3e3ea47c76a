# An MLflow server on PostgreSQL, with its artifacts in an S3 store:
#   DB_PASSWORD=... S3_SECRET=... docker compose -f infra/compose.yaml up --detach
# MLflow has no login, so it is published on 127.0.0.1. For a cluster on a network that you trust, also set
# MLFLOW_ADDRESS to this machine's address there, and MLFLOW_HOST to its name, if clients use one.
name: tiger-mlflow

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: mlflow
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set S3_SECRET}

services:
  db:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${DB_PASSWORD:?set DB_PASSWORD}
    volumes: [db:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s
    restart: unless-stopped

  s3: # it makes the bucket on the first upload
    image: chrislusf/seaweedfs:4.18
    command: [server, -dir=/data, -s3, -master.telemetry=false, -master.volumeSizeLimitMB=1024, -volume.max=0]
    environment: *s3-keys
    volumes: [s3:/data]
    restart: unless-stopped

  mlflow:
    build:
      dockerfile_inline: |
        FROM python:3.14-slim
        RUN pip install --no-cache-dir mlflow==3.19.0 psycopg2-binary boto3
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --backend-store-uri=postgresql+psycopg2://mlflow@db/mlflow
      - --artifacts-destination=s3://mlflow
    environment:
      <<: *s3-keys
      PGPASSWORD: ${DB_PASSWORD}
      MLFLOW_S3_ENDPOINT_URL: http://s3:8333
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_SERVER_ALLOWED_HOSTS: >-
        localhost:*, 127.0.0.1:*, 10.*, 172.*, 192.168.*,
        ${MLFLOW_ADDRESS:-127.0.0.1}:*, ${MLFLOW_HOST:-localhost}, ${MLFLOW_HOST:-localhost}:*
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: http://${MLFLOW_ADDRESS:-127.0.0.1}:5000,http://${MLFLOW_HOST:-localhost}:5000
    ports: ["${MLFLOW_ADDRESS:-127.0.0.1}:5000:5000"]
    depends_on:
      db: {condition: service_healthy}
      s3: {condition: service_started}
    restart: unless-stopped

volumes:
  db:
  s3:
