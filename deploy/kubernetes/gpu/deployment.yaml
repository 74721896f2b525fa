apiVersion: apps/v1
kind: Deployment
metadata:
  name: gemmserve
spec:
  strategy:
    rollingUpdate: { maxUnavailable: 1, maxSurge: 0 } # an update must not need a spare GPU
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: gemmserve
          resources: # the driver needs host memory too
            requests: { memory: 8Gi }
            limits: { memory: 8Gi, nvidia.com/gpu: 1 }
