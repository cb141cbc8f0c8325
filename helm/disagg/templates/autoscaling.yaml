{{- range $role := list "prefill" "decode" }}
{{- with (index $.Values $role).autoscaling }}
{{- if .enabled }}
{{- if not (has $role (splitList " " (include "disagg.components" $))) }}
  {{- fail (printf "%s.autoscaling needs a Deployment of that role: unset singlePod, and give it replicas" $role) }}
{{- end }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
  {{- fail (printf "%s.autoscaling.minReplicas is more than its maxReplicas" $role) }}
{{- end }}
---
{{- if eq $.Values.autoscaler.kind "keda" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels: {{- include "disagg.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name }}-{{ $role }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced:
    # KEDA's own name for it has a prefix, and would be too long for a long release.
    horizontalPodAutoscalerConfig: {name: {{ $.Release.Name }}-{{ $role }}}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaler.prometheusUrl is needed for KEDA" $.Values.autoscaler.prometheusUrl | quote }}
        query: max(disagg_desired_replicas{namespace="{{ $.Release.Namespace }}",release="{{ $.Release.Name }}",role="{{ $role }}"})
        threshold: "1"
        ignoreNullValues: "false" # with no figure, the count stays
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels: {{- include "disagg.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-{{ $role }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: disagg_desired_replicas
          selector:
            matchLabels: {release: {{ $.Release.Name | quote }}, role: {{ $role }}}
        target: {type: AverageValue, averageValue: "1"}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
