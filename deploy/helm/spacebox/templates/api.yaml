{{- $name := include "spacebox.name" . }}
{{- $api := .Values.api }}
{{- $us := list . "api" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-api
  labels: {{- include "spacebox.labels" $us | nindent 4 }}
spec:
  replicas: {{ $api.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: {{- include "spacebox.selector" $us | nindent 6 }}
  template:
    metadata:
      labels: {{- include "spacebox.labels" $us | nindent 8 }}
      annotations: {{ toJson $api.podAnnotations }}
    spec:
      {{- include "spacebox.pod" (list . $api) | nindent 6 }}
      serviceAccountName: {{ $name }}-api
      terminationGracePeriodSeconds: {{ $api.terminationGracePeriodSeconds }}
      securityContext: {{- include "spacebox.unprivilegedPod" . | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "spacebox.selector" $us | nindent 14 }}
      containers:
        - name: api
          {{- include "spacebox.image" . | nindent 10 }}
          args: [spacebox, serve, --listen, "0.0.0.0:8080"]
          securityContext: {{- include "spacebox.unprivilegedContainer" . | nindent 12 }}
          ports: {{- include "spacebox.ports" . | nindent 12 }}
          env:
            - { name: SPACEBOX_ROLE, value: api }
            - { name: SPACEBOX_SECRET_KEY_FILE, value: /etc/spacebox/keys/secret-key }
            {{- include "spacebox.databaseEnv" . | nindent 12 }}
            {{- include "spacebox.env" . | nindent 12 }}
            {{- with $api.env }}{{ toYaml . | nindent 12 }}{{ end }}
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Connections still arrive until every machine has dropped this endpoint.
            preStop:
              sleep: { seconds: 5 }
          resources: {{ toJson $api.resources }}
          volumeMounts:
            - { name: keys, mountPath: /etc/spacebox/keys, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            {{- include "spacebox.databaseMount" . | nindent 12 }}
            {{- with $api.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: keys
          projected:
            defaultMode: 0440
            sources:
              {{- include "spacebox.keyFile" (list .Values.secrets.secretKey "secret-key") | nindent 14 }}
              {{- include "spacebox.keyFile" (list .Values.secrets.clusterKey "cluster-key") | nindent 14 }}
        - { name: tmp, emptyDir: {} }
        {{- include "spacebox.databaseVolume" . | nindent 8 }}
        {{- with $api.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-api
  labels: {{- include "spacebox.labels" $us | nindent 4 }}
spec:
  maxUnavailable: {{ $api.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "spacebox.selector" $us | nindent 6 }}
