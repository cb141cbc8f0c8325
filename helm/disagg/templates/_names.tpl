{{/* Names are the release's and a suffix of at most 10 characters, so the longest release name fits. */}}

{{- define "disagg.selector" -}}
app.kubernetes.io/name: disagg
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "disagg.labels" -}}
{{ include "disagg.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A router's tokenizer is one model's, so it finds only that model's workers. */}}
{{- define "disagg.modelLabel" -}}
{{ .Values.model | sha256sum | trunc 16 }}
{{- end }}

{{/* Helm reads every number as a float, and would print a large one with an exponent. */}}
{{- define "disagg.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) }}
{{- end }}

{{- define "disagg.image" -}}
{{ .Values.image.repository }}:{{ include "disagg.text" (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}

{{/* The names of a single Pod's workers' HTTP ports, as a JSON list, in the order that `--worker-port` deals them. */}}
{{- define "disagg.workerPorts" -}}
{{- $names := list }}
{{- range $role := ternary (list "prefill" "decode") list .Values.singlePod }}
  {{- range until (int (index $.Values $role).replicas) }}{{ $names = append $names (print $role "-" .) }}{{ end }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* The Deployments that there are, apart by spaces. A single Pod stands as the router. */}}
{{- define "disagg.components" -}}
router
{{- if not .Values.singlePod }}{{ if .Values.prefill.replicas }} prefill{{ end }} decode{{ end }}
{{- end }}
