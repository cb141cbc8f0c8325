{{- if .Values.networkPolicy.enabled }}
{{- range $component := splitList " " (include "disagg.components" $) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
  labels: {{- include "disagg.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "disagg.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
  policyTypes: [Ingress]
  ingress:
    # Any port, since NIXL picks its own.
    - from:
        - podSelector:
            matchLabels: {{- include "disagg.selector" $ | nindent 14 }}
    {{- $policy := $.Values.networkPolicy }}
    {{- $peers := $policy.metricsFrom }}
    {{- if eq $component "router" }}
      {{- $peers = and $policy.clientsFrom (concat $policy.clientsFrom $policy.metricsFrom) }}
    {{- end }}
    - ports: [{port: http}]
      {{- with $peers }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with include "disagg.workerPorts" $ | fromJsonArray }}
    - ports:
        {{- range . }}
        - port: {{ . }}
        {{- end }}
      {{- with $policy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
