# An MLA model from a volume, with KV over RDMA. The resource's name is that of your RDMA device plugin.
model: /models/DeepSeek-V2-Lite-Chat
servedModelName: deepseek-v2-lite
offline: true
weightsVolume:
  persistentVolumeClaim: {claimName: weights, readOnly: true}
engineArgs: [--kv-transport=nixl, --max-model-len=32768]
prefill: &worker
  replicas: 2
  tensorParallelSize: 2
  resources:
    requests: {cpu: "12", memory: 64Gi}
    limits: {rdma/ib: 1}
  # RDMA pins memory, and only root gets an added capability. Neither is needed where the memlock limit is lifted.
  podSecurityContext: {runAsNonRoot: false, runAsUser: 0}
  securityContext:
    capabilities: {add: [IPC_LOCK]}
decode: *worker
