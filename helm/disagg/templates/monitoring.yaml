{{- with .Values.monitoring }}
{{- if .podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name | quote }}
  labels: {{- merge (deepCopy .labels) (include "disagg.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "disagg.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    {{- range $port := prepend (include "disagg.workerPorts" $ | fromJsonArray) "http" }}
    - port: {{ $port }}
      interval: 15s
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_instance], targetLabel: release}
        {{- if eq $port "http" }}
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: component}
        - {sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
        {{- else }}
        - {replacement: {{ splitList "-" $port | first }}, targetLabel: component}
        - {sourceLabels: [__meta_kubernetes_pod_name], replacement: "${1}/{{ $port }}", targetLabel: instance}
        {{- end }}
    {{- end }}
{{- end }}
{{- if .prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name | quote }}
  labels: {{- merge (deepCopy .labels) (include "disagg.labels" $ | fromYaml) | toYaml | nindent 4 }}
spec:
  {{- /* The file serves every release at once. Here it is narrowed to this one. */}}
  {{- $own := printf "namespace=%q,release=%q" $.Release.Namespace $.Release.Name }}
  {{- $.Files.Get "rules/alerts.yaml" | replace "release!=\"\"" $own | nindent 2 }}
{{- end }}
{{- if .dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-grafana
  labels: {{- merge (deepCopy .dashboardLabels) (include "disagg.labels" $ | fromYaml) | toYaml | nindent 4 }}
data: {{- ($.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
{{- end }}
