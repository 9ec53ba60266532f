apiVersion: v1
kind: Service
metadata:
  name: slipway
spec:
  # Headless, so that a client sees every replica. Behind one address, gRPC's single connection
  # would send all its calls to one of them.
  clusterIP: None
  ports:
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: metrics, port: 8002, targetPort: metrics}
