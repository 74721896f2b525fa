# `docker compose up` serves on 127.0.0.1:8000, and gRPC on 50051.
# docs/deployment.md describes the profiles.
name: gemmserve
include:
  - deploy/compose/service.yaml
  - deploy/compose/replicas.yaml
  - deploy/compose/monitoring.yaml
