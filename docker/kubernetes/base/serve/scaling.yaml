apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: slipway
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: slipway}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: ContainerResource
      containerResource:
        container: serve
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: slipway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: serve}
