apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
configMapGenerator:
  - name: gemmserve
    behavior: merge
    literals:
      - GEMMSERVE_DEVICES=cpu,opencl # not ready without its GPU
patches:
  - path: deployment.yaml
  - path: autoscaler.yaml
