# CPU use says little of a GPU's load. This needs a metrics adapter, such as prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: slipway
spec:
  metrics:
    - type: Pods
      pods:
        metric: {name: slipway_queue_fill_ratio}
        target: {type: AverageValue, averageValue: 50m}
