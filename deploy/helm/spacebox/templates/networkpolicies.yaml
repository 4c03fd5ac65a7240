{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- range $role, $other := dict "api" "node" "node" "api" }}
{{- $egress := get $policy (printf "%sEgress" $role) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "spacebox.name" $ }}-{{ $role }}
  labels: {{- include "spacebox.labels" (list $ $role) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "spacebox.selector" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress{{ if $egress }}, Egress{{ end }}]
  ingress:
    - ports: [{ port: 7070 }]
      from:
        - podSelector:
            matchLabels: {{- include "spacebox.selector" (list $ $other) | nindent 14 }}
    {{- if eq $role "api" }}
    - ports: [{ port: 8080 }]
      {{- with $policy.clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- with $policy.scrapers }}
    - ports: [{ port: 8080 }]
      from: {{ toJson . }}
    {{- end }}
  {{- with $egress }}
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - ports: [{ port: 7070 }]
      to:
        - podSelector:
            matchLabels: {{- include "spacebox.selector" (list $ $other) | nindent 14 }}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
