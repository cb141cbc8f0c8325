apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "disagg.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
  selector:
    {{- include "disagg.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $.Release.Name | quote }}
  labels: {{- include "disagg.labels" $ | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ .host | quote }}], secretName: {{ .tlsSecret | quote }}}
  {{- end }}
  rules:
    - host: {{ required "ingress.host is needed with ingress.enabled" .host | quote }}
      http:
        paths:
          # Not /metrics, which needs no key.
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: {{ $.Release.Name | quote }}, port: {name: http}}
{{- end }}
{{- end }}
