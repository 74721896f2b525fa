apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gemmserve
spec:
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 60 }
    # A GPU can be full while its host is idle. This takes a metrics adapter, such as
    # prometheus-adapter. Without one, the fleet grows by CPU alone and never shrinks.
    - type: Pods
      pods:
        metric: { name: gemmserve_queue_depth }
        target: { type: AverageValue, averageValue: "8" }
