{{- $name := include "spacebox.name" . }}
{{- $service := .Values.api.service }}
{{- $api := list . "api" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "spacebox.labels" $api | nindent 4 }}
  annotations: {{ toJson $service.annotations }}
spec:
  type: {{ $service.type }}
  selector: {{- include "spacebox.selector" $api | nindent 4 }}
  ports:
    - name: http
      port: {{ $service.port }}
      targetPort: http
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
# Apart from the one above, so that exposing the API never exposes the port that nodes join on.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-cluster
  labels: {{- include "spacebox.labels" $api | nindent 4 }}
spec:
  selector: {{- include "spacebox.selector" $api | nindent 4 }}
  ports:
    - { name: cluster, port: 7070, targetPort: cluster }
