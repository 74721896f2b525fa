services:
  gemmserve:
    extends: { file: common.yaml, service: server }
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]

  gpu:
    extends: { file: common.yaml, service: server }
    profiles: [gpu]
    ports: ["127.0.0.1:8001:8000", "127.0.0.1:50052:50051"]
    environment:
      GEMMSERVE_DEVICES: cpu,opencl # so it is unhealthy, not just slow, without its GPU
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu, compute, utility] }

volumes:
  data:
