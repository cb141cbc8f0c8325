# A name on the Hugging Face hub, or a folder under /models (see weightsVolume). Required.
model: ""
revision: "" # a commit on the hub. Pin it, or Pods that start later may get other weights
servedModelName: ""

image:
  repository: "" # required: build it from the Dockerfile
  tag: "" # unset: the chart's appVersion
  pullPolicy: IfNotPresent

device: cuda # or cpu. With cuda, a worker asks for tensorParallelSize of gpuResource
gpuResource: nvidia.com/gpu
engineArgs: [] # for the workers of both roles, such as --max-model-len=32768

# Seconds. Unset: from the workers' measured speed.
ttftTarget: null
itlTarget: null
remotePrefill: auto

# One Pod that runs `disagg serve`, with all the GPUs, so that KV moves by CUDA IPC. It has prefill.replicas and
# decode.replicas workers, router.extraArgs, and the other settings of decode.
singlePod: false

loadSeconds: 1800 # that a Pod may take to download and load the model
drainSeconds: 120 # for the work in hand, when a Pod is to end. A router's streams must finish within it

cacheVolume: {} # for downloads and kernels; unset: an emptyDir. A ReadWriteMany claim saves each Pod the download
weightsVolume: {} # mounted read-only at /models
offline: false # never ask the hub

# Each is a value, or the name of a Secret of yours and a key in it.
secrets:
  hubToken: {value: "", existingSecret: "", key: hub-token}
  apiKey: {value: "", existingSecret: "", key: api-key}
  tenants: {value: "", existingSecret: "", key: tenants} # a tenants file in YAML. Routers see a change without a restart
  responseStore: {value: "", existingSecret: "", key: response-store} # a redis:// URL, for previous_response_id
  cluster: {value: "", existingSecret: "", key: cluster-secret} # unset: made at install, and kept

router:
  replicas: 2
  <<: &pod
    resources: {}
    nodeSelector: {}
    tolerations: []
    affinity: {}
    extraArgs: []
    env: []
    volumes: []
    volumeMounts: []
    annotations: {}
    imagePullSecrets: []
    podSecurityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
    securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}

prefill: &worker
  replicas: 1 # 0 is colocated serving
  tensorParallelSize: 1
  shmSize: 2Gi # NCCL uses it between ranks
  # The KV tiers, for each rank, such as 100Gi. The chart adds them to the Pod's resources.
  hostCacheSize: "" # unset: half of the memory that is spare. "0": no host tier
  diskCacheSize: "" # unset: no disk tier
  diskCacheVolume: {} # unset: an emptyDir, which ends with its Pod. A hostPath on a local SSD serves the next Pod too
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8}
  <<: *pod

decode: *worker # with two or more, an upgrade pauses no stream

autoscaler:
  kind: keda # or hpa, which needs an adapter that serves disagg_desired_replicas as an external metric
  prometheusUrl: "" # for keda

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  clientsFrom: [] # NetworkPolicy peers that may reach the router. Unset: anyone
  metricsFrom: [] # those that may scrape: workers, and routers despite clientsFrom. Unset: anyone may scrape workers

monitoring:
  podMonitor: false
  prometheusRule: false
  labels: {} # on those two, for the Prometheus operator's selectors
  dashboards: false # as ConfigMaps for Grafana's sidecar
  dashboardLabels: {grafana_dashboard: "1"}
