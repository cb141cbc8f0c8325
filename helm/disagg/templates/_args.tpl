{{/* A component's command line, as a YAML list. Takes the root and the component. */}}
{{- define "disagg.args" -}}
{{- $values := .root.Values }}
{{- $args := list (ternary "serve" .component $values.singlePod) $values.model "--host=0.0.0.0" "--port=8000" }}
{{- $args = append $args (printf "--drain-timeout=%d" (int $values.drainSeconds)) }}
{{- with $values.revision }}{{ $args = append $args (print "--revision=" .) }}{{ end }}
{{- if eq .component "router" }}
  {{- $args = append $args (print "--remote-prefill=" $values.remotePrefill) }}
  {{- $args = append $args (printf "--no-worker-timeout=%d" (int $values.loadSeconds)) }}
  {{- with $values.servedModelName }}{{ $args = append $args (print "--served-model-name=" .) }}{{ end }}
  {{- if include "disagg.hasTenants" .root }}{{ $args = append $args "--tenants-file=/tenants/tenants.yaml" }}{{ end }}
  {{- with $values.ttftTarget }}{{ $args = append $args (print "--ttft-target=" .) }}{{ end }}
  {{- with $values.itlTarget }}{{ $args = append $args (print "--itl-target=" .) }}{{ end }}
{{- end }}
{{- if $values.singlePod }}
  {{- range $role := list "prefill" "decode" }}
    {{- $own := index $values $role }}
    {{- $args = append $args (printf "--%s=%d" $role (int $own.replicas)) }}
    {{- $args = append $args (printf "--%s-tensor-parallel-size=%d" $role (int $own.tensorParallelSize)) }}
  {{- end }}
  {{- $args = concat $args (include "disagg.tierArgs" $values.decode | fromJsonArray) }}
  {{- $args = concat $args (list "--worker-port=8001" (print "--device=" $values.device)) $values.engineArgs $values.decode.extraArgs }}
{{- else if eq .component "router" }}
  {{- $labels := printf "app.kubernetes.io/instance=%s,disagg/worker-of=%s" .root.Release.Name (include "disagg.modelLabel" .root) }}
  {{- $args = append $args (print "--worker-selector=" $labels) }}
{{- else }}
  {{- $args = concat $args (list "--control-port=8001" "--transfer-port=8100" "--wait-for-router") }}
  {{- $args = append $args (printf "--tensor-parallel-size=%d" (int (index $values .component).tensorParallelSize)) }}
  {{- $args = concat $args (include "disagg.tierArgs" (index $values .component) | fromJsonArray) }}
  {{- $args = concat $args (list (print "--device=" $values.device)) $values.engineArgs }}
{{- end }}
{{- range concat $args (index $values .component).extraArgs }}
- {{ include "disagg.text" . | quote }}
{{- end }}
{{- end }}

{{/* Whether routers have a tenants file. With --reuse-values, the values of an older chart lack its entry. */}}
{{- define "disagg.hasTenants" -}}
{{- if or (.Values.secrets.tenants).value (.Values.secrets.tenants).existingSecret }}true{{ end }}
{{- end }}

{{/* A variable from one of `secrets`, if that is set. Takes the root, the variable and the secret's name. */}}
{{- define "disagg.secretVariable" -}}
{{- $secret := index .root.Values.secrets .secret }}
{{- if or $secret.existingSecret $secret.value (eq .secret "cluster") }}
- name: {{ .variable }}
  valueFrom:
    secretKeyRef:
      name: {{ $secret.existingSecret | default .root.Release.Name | quote }}
      key: {{ ternary $secret.key .secret (ne $secret.existingSecret "") | quote }}
{{- end }}
{{- end }}
