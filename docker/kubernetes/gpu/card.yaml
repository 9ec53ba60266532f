# For the build and the replicas alike: a TensorRT plan runs only on the GPU model that made it.
- op: add
  path: /spec/template/spec/nodeSelector
  value: {nvidia.com/gpu.product: NVIDIA-L4}
- op: add
  path: /spec/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
- op: add
  path: /spec/template/spec/containers/0/resources/limits
  value: {nvidia.com/gpu: 1, cpu: 4, memory: 16Gi}
