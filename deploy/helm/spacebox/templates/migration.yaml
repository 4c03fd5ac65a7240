{{- $us := list . "migration" }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "spacebox.name" . }}-migration
  labels: {{- include "spacebox.labels" $us | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 4
  activeDeadlineSeconds: {{ .Values.migration.activeDeadlineSeconds }}
  template:
    metadata:
      labels: {{- include "spacebox.labels" $us | nindent 8 }}
    spec:
      {{- /* Where the API may run, the database can be reached. */}}
      {{- include "spacebox.pod" (list . .Values.api) | nindent 6 }}
      restartPolicy: Never
      securityContext: {{- include "spacebox.unprivilegedPod" . | nindent 8 }}
      containers:
        - name: migration
          {{- include "spacebox.image" . | nindent 10 }}
          args: [spacebox, migrate]
          securityContext: {{- include "spacebox.unprivilegedContainer" . | nindent 12 }}
          env: {{- include "spacebox.databaseEnv" . | nindent 12 }}
          resources: {{ toJson .Values.migration.resources }}
          {{- if .Values.database.authorities.name }}
          volumeMounts: {{- include "spacebox.databaseMount" . | nindent 12 }}
      volumes: {{- include "spacebox.databaseVolume" . | nindent 8 }}
          {{- end }}
