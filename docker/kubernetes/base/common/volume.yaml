apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: slipway-models
spec:
  # The build writes while replicas on other nodes read. Add a storageClassName that allows it.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
