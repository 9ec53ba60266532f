apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: slipway
resources: [../base/common, inference-service.yaml]
images:
  # Where you pushed the image.
  - {name: slipway, newName: registry.example.com/slipway-cpu, newTag: 0.1.0}
