{{- /* spacebox never calls the Kubernetes API, so these have no Role. They are for IRSA and the like. */}}
{{- range $role := list "api" "node" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "spacebox.name" $ }}-{{ $role }}
  labels: {{- include "spacebox.labels" (list $ $role) | nindent 4 }}
  annotations: {{ toJson (get $.Values $role).serviceAccountAnnotations }}
automountServiceAccountToken: false
{{- end }}
