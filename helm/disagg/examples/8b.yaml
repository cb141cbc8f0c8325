# An 8B model on 4 to 12 GPUs, watched by the Prometheus operator and scaled by KEDA.
model: Qwen/Qwen3-8B
engineArgs: [--max-model-len=32768]
ttftTarget: 2
itlTarget: 0.025
cacheVolume:
  persistentVolumeClaim: {claimName: model-cache}
secrets:
  apiKey: {existingSecret: disagg-keys}
  cluster: {existingSecret: disagg-keys}
prefill:
  autoscaling: {enabled: true, minReplicas: 1, maxReplicas: 4}
  hostCacheSize: 96Gi
  resources: &resources
    requests: {cpu: "6", memory: 32Gi}
decode:
  autoscaling: {enabled: true, minReplicas: 3, maxReplicas: 8}
  hostCacheSize: 96Gi
  resources: *resources
autoscaler:
  prometheusUrl: http://prometheus-operated.monitoring:9090
monitoring: {podMonitor: true, prometheusRule: true, dashboards: true}
