apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml]
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/name: slipway
      app.kubernetes.io/component: serve
