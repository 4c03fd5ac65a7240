{{- define "spacebox.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{/* These two take a list: the root context, and a component. */}}
{{- define "spacebox.selector" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "spacebox.labels" -}}
{{ include "spacebox.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "spacebox.image" -}}
{{- $image := .Values.image -}}
{{- $version := $image.digest | empty | ternary (printf ":%s" ($image.tag | default .Chart.AppVersion)) (printf "@%s" $image.digest) -}}
image: {{ printf "%s%s" (required "set image.repository to your build of deploy/Containerfile" $image.repository) $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* What every pod has. Takes a list: the root context, and a role's values. */}}
{{- define "spacebox.pod" -}}
automountServiceAccountToken: false
{{- /* A Service named spacebox would add SPACEBOX_* variables, which are our settings. */}}
enableServiceLinks: false
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick (last .) "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "spacebox.unprivilegedPod" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
fsGroup: 10001
seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- define "spacebox.unprivilegedContainer" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: { drop: [ALL] }
{{- end }}

{{- define "spacebox.databaseEnv" -}}
- name: SPACEBOX_DATABASE_URL
  valueFrom:
    secretKeyRef: {{ toJson .Values.secrets.databaseUrl }}
{{- if .Values.database.authorities.name }}
- { name: PGSSLROOTCERT, value: /etc/spacebox/database/ca.pem }
{{- end }}
{{- end }}

{{- define "spacebox.databaseMount" -}}
{{- if .Values.database.authorities.name -}}
- { name: database, mountPath: /etc/spacebox/database, readOnly: true }
{{- end }}
{{- end }}

{{- define "spacebox.databaseVolume" -}}
{{- if .Values.database.authorities.name -}}
- name: database
  configMap:
    name: {{ .Values.database.authorities.name | quote }}
    items: [{ key: {{ .Values.database.authorities.key | quote }}, path: ca.pem }]
{{- end }}
{{- end }}

{{/* Takes a list: a reference to a Secret, and a file name. */}}
{{- define "spacebox.keyFile" -}}
- secret:
    name: {{ (first .).name | quote }}
    items: [{ key: {{ (first .).key | quote }}, path: {{ last . }} }]
{{- end }}

{{/* The variables of both roles. */}}
{{- define "spacebox.env" -}}
{{- $storage := .Values.storage -}}
- { name: SPACEBOX_CLUSTER_KEY_FILE, value: /etc/spacebox/keys/cluster-key }
- name: SPACEBOX_STORAGE_URL
  value: {{ required "set storage.url to s3://BUCKET/PREFIX" $storage.url | quote }}
{{- with $storage.region }}
- { name: AWS_REGION, value: {{ quote . }} }
{{- end }}
{{- with $storage.endpoint }}
- { name: AWS_ENDPOINT_URL, value: {{ quote . }} }
{{- if hasPrefix "http://" . }}
- { name: AWS_ALLOW_HTTP, value: "true" }
{{- end }}
{{- end }}
{{- with $storage.credentialsSecret }}
{{- range $key := list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
- name: {{ $key }}
  valueFrom:
    secretKeyRef: { name: {{ quote $storage.credentialsSecret }}, key: {{ $key }} }
{{- end }}
{{- end }}
{{- range $name, $value := .Values.settings }}
- name: SPACEBOX_{{ upper $name }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- end }}

{{- define "spacebox.ports" -}}
- { name: http, containerPort: 8080 }
- { name: cluster, containerPort: 7070 }
{{- end }}
