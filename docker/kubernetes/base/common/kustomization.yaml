# What every way of serving needs: the models, built onto a shared volume, and the network's rules.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, volume.yaml, build.yaml, network.yaml]
configMapGenerator:
  - name: slipway-recipes
    files: [minilm.toml]
