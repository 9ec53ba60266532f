# The pod of ../base/serve/deployment.yaml, which gives the reasons, with KServe running it.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: slipway
  annotations:
    serving.kserve.io/deploymentMode: Standard
    prometheus.io/scrape: "true"
    prometheus.io/port: "8002"
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    scaleMetric: cpu
    scaleTarget: 70
    labels:
      app.kubernetes.io/name: slipway
      app.kubernetes.io/component: serve
    automountServiceAccountToken: false
    shareProcessNamespace: true
    terminationGracePeriodSeconds: 30
    securityContext:
      runAsNonRoot: true
      seccompProfile: {type: RuntimeDefault}
    containers:
      - name: kserve-container
        image: slipway
        args: [serve, --host=0.0.0.0, --metrics, --reload, --max-connection-age=60]
        env:
          - {name: PROTOCOL, value: v2}
        # KServe routes to the first port, and tells its protocol by its name.
        ports:
          - {name: grpc, containerPort: 8001, protocol: TCP}
          - {name: metrics, containerPort: 8002, protocol: TCP}
        # KServe would fill in smaller requests.
        resources:
          requests: {cpu: 2, memory: 4Gi}
          limits: {cpu: 2, memory: 4Gi}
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
        livenessProbe:
          exec: *probe
          timeoutSeconds: 15
          periodSeconds: 60
          failureThreshold: 10
        lifecycle:
          preStop:
            sleep: {seconds: 5}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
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
