apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, autoscaler.yaml, disruption-budget.yaml]
labels:
  - pairs: { app.kubernetes.io/name: gemmserve }
    includeSelectors: true
configMapGenerator:
  - name: gemmserve
    literals:
      - GEMMSERVE_STORE=s3://gemmserve
      - GEMMSERVE_GRPC_PORT=50051
      - GEMMSERVE_SHUTDOWN_DELAY=5 # until every node has stopped sending requests
      # These three and the server itself stay within the memory limit.
      - GEMMSERVE_MEMORY_BUDGET=2GiB
      - GEMMSERVE_MAX_IN_FLIGHT_SIZE=1GiB
      - GEMMSERVE_MAX_SCRATCH_SIZE=1GiB
