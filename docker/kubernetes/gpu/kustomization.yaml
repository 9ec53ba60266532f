apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: slipway
resources: [../base/common, ../base/serve]
images:
  # Where you pushed the image.
  - {name: slipway, newName: registry.example.com/slipway-gpu, newTag: 0.1.0}
configMapGenerator:
  - name: slipway-recipes
    behavior: replace
    files: [minilm.toml]
patches:
  - path: card.yaml
    target: {kind: Job|Deployment}
  - path: autoscaler.yaml
