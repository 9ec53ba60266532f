apiVersion: batch/v1
kind: Job
metadata:
  name: slipway-build
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        app.kubernetes.io/name: slipway
        app.kubernetes.io/component: build
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: recipes
          image: slipway
          command: [sh, -c, cp /recipes/*.toml /models]
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: recipes, mountPath: /recipes}
            - {name: models, mountPath: /models}
      containers:
        - name: build
          image: slipway
          args: [build]
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          # As many cores as a replica has, so that candidates are timed as they will be served.
          resources:
            limits: {cpu: 2, memory: 8Gi}
          securityContext: *confined
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: recipes
          configMap: {name: slipway-recipes}
        - name: models
          persistentVolumeClaim: {claimName: slipway-models}
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
