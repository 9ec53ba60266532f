apiVersion: apps/v1
kind: Deployment
metadata:
  name: slipway
spec:
  # The autoscaler sets the replicas.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      # So that the pod's own first process reaps those that a restarted Triton leaves.
      shareProcessNamespace: true
      # 5 s to leave the Service, and 15 s for open requests.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: serve}
      initContainers:
        - name: first-build
          image: slipway
          command: [sh, -c, "until ls /models/*/config.pbtxt 2>/dev/null; do sleep 5; done"]
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      containers:
        - name: serve
          image: slipway
          # A client looks for new replicas only when a connection ends.
          args: [serve, --host=0.0.0.0, --metrics, --reload, --max-connection-age=60]
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # Threads are fitted to the CPU limit. Without one, they would be fitted to the node.
          resources:
            limits: {cpu: 2, memory: 4Gi}
          # Triton's own health call stays green when a model's process has died.
          startupProbe:
            exec: &probe {command: [slipway, probe, --timeout=10]}
            timeoutSeconds: 15
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            exec: *probe
            timeoutSeconds: 15
            periodSeconds: 10
            failureThreshold: 2
          # The last resort: `slipway serve` restarts Triton itself, and the models must load again.
          livenessProbe:
            exec: *probe
            timeoutSeconds: 15
            periodSeconds: 60
            failureThreshold: 10
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          securityContext: *confined
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: slipway-models, readOnly: true}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
