# What the services in the other files extend.
services:
  hardened:
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: json-file # which Podman has too, unlike `local`
      options: { max-size: 20m, max-file: "5" }

  server:
    extends: hardened
    build: ../..
    stop_grace_period: 40s # more than the shutdown's delay and timeout together
    volumes: ["data:/data"]
    networks:
      default:
        aliases: [gemmserve-all] # Prometheus finds whichever servers run by this name
    environment:
      GEMMSERVE_STORE: ${GEMMSERVE_STORE:-/data/store}
      GEMMSERVE_GRPC_PORT: "50051"
      # These are passed on if they are set, in the shell or in .env.
      GEMMSERVE_API_KEY:
      GEMMSERVE_ALLOWED_HOSTS:
      GEMMSERVE_MODEL:
      GEMMSERVE_PRELOAD:
      GEMMSERVE_THREADS:
      GEMMSERVE_MEMORY_BUDGET:
      GEMMSERVE_MAX_IN_FLIGHT_SIZE:
      GEMMSERVE_MAX_GRPC_SIZE:
      HF_TOKEN:
      HF_ENDPOINT:
      AWS_ENDPOINT_URL:
      AWS_REGION:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
    healthcheck: # the image's check, more often
      interval: 5s
