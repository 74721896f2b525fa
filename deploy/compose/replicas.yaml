# Traefik is given the replicas' names, in ../traefik/routes.yaml, so it needs no Docker socket.
services:
  replica-1: &replica
    extends: { file: common.yaml, service: server }
    profiles: [replicas]
    environment:
      GEMMSERVE_THREADS: ${GEMMSERVE_THREADS:-2} # they share one machine
      GEMMSERVE_SHUTDOWN_DELAY: "2" # until Traefik has seen that it is not ready
  replica-2: *replica
  replica-3: *replica

  traefik:
    extends: { file: common.yaml, service: hardened }
    profiles: [replicas]
    image: docker.io/library/traefik:v3.7.1
    user: "65534:65534"
    working_dir: /etc/traefik
    volumes: ["../traefik:/etc/traefik:ro"]
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [replica-1, replica-2, replica-3]
    healthcheck:
      test: [CMD, traefik, healthcheck]
      interval: 5s
