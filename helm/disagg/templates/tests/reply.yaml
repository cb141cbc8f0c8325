{{- /* The test cannot know a tenant's key, so with tenants it needs secrets.apiKey. */}}
{{- if or (not (include "disagg.hasTenants" .)) .Values.secrets.apiKey.value .Values.secrets.apiKey.existingSecret }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  labels: {{- include "disagg.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  {{- $own := .Values.router }}
  securityContext: {{- toYaml $own.podSecurityContext | nindent 4 }}
  {{- range $field := list "nodeSelector" "tolerations" "imagePullSecrets" "volumes" }}
  {{- with index $own $field }}
  {{ $field }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  containers:
    - name: test
      image: {{ include "disagg.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [bench, "--base-url=http://{{ .Release.Name }}:{{ .Values.service.port }}", --limit=1, --input-len=32, --output-len=8, --ttft-target=60, --itl-target=10]
      {{- with include "disagg.secretVariable" (dict "root" . "secret" "apiKey" "variable" "DISAGG_API_KEY") }}
      env: {{- . | indent 8 }}
      {{- end }}
      securityContext: {{- toYaml $own.securityContext | nindent 8 }}
      {{- with $own.volumeMounts }}
      volumeMounts: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
