# Triton authenticates nobody, so this is the only control of who calls it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipway-serve
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: slipway
      app.kubernetes.io/component: serve
  # With no egress rule: a built repository needs no network.
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {slipway/client: "true"}
      ports: [{port: grpc}]
    - from:
        - namespaceSelector:
            matchLabels: {slipway/monitor: "true"}
      ports: [{port: metrics}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slipway-build
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: slipway
      app.kubernetes.io/component: build
  policyTypes: [Ingress, Egress]
  # DNS, and HTTPS for the hub.
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
        - {port: 443, protocol: TCP}
