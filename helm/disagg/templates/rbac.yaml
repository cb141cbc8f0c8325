{{- if not .Values.singlePod }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "disagg.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "disagg.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "disagg.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-router}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-router, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
