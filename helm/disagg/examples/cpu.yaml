# A trial with no GPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: cpu
engineArgs: [--max-model-len=2048]
router:
  replicas: 1
prefill: &worker
  resources:
    requests: {cpu: 500m}
    limits: {cpu: "2", memory: 4Gi}
decode: *worker
