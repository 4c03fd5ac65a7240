{{- $name := include "spacebox.name" . }}
{{- $node := .Values.node }}
{{- $us := list . "node" }}
{{- $memory := printf "%dMi" (add $node.capacityMemoryMiB $node.overheadMemoryMiB) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-node
  labels: {{- include "spacebox.labels" $us | nindent 4 }}
spec:
  updateStrategy:
    # No surge: two pods on one machine would share a home.
    rollingUpdate: { maxUnavailable: {{ $node.maxUnavailable }}, maxSurge: 0 }
  selector:
    matchLabels: {{- include "spacebox.selector" $us | nindent 6 }}
  template:
    metadata:
      labels: {{- include "spacebox.labels" $us | nindent 8 }}
      annotations: {{ toJson $node.podAnnotations }}
    spec:
      {{- include "spacebox.pod" (list . $node) | nindent 6 }}
      serviceAccountName: {{ $name }}-node
      terminationGracePeriodSeconds: {{ $node.terminationGracePeriodSeconds }}
      containers:
        - name: node
          {{- include "spacebox.image" . | nindent 10 }}
          args: [spacebox-node, --listen, "0.0.0.0:8080"]
          securityContext:
            # For /dev/kvm, and for each jail's namespaces, tap and cgroup. No VMM keeps any of it.
            privileged: true
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
          ports: {{- include "spacebox.ports" . | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: SPACEBOX_NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - { name: SPACEBOX_CLUSTER_ADVERTISE, value: "$(POD_IP):7070" }
            - { name: SPACEBOX_CLUSTER_JOIN, value: "{{ $name }}-cluster:7070" }
            # On one mount, so that the home can link to the cache's files.
            - { name: SPACEBOX_HOME, value: /var/lib/spacebox/home }
            - { name: SPACEBOX_CACHE, value: /var/lib/spacebox/cache }
            - { name: SPACEBOX_CAPACITY_MEMORY_MIB, value: "{{ int $node.capacityMemoryMiB }}" }
            - { name: SPACEBOX_ALLOW_EMULATION, value: "{{ $node.allowEmulation }}" }
            {{- include "spacebox.env" . | nindent 12 }}
            {{- with $node.env }}{{ toYaml . | nindent 12 }}{{ end }}
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: {{ div $node.startupSeconds 2 }}
          livenessProbe:
            # Patient, since a restart ends every VM.
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 10
            failureThreshold: 18
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ merge (deepCopy $node.resources) (dict "requests" (dict "memory" $memory)) | toJson }}
          volumeMounts:
            - { name: state, mountPath: /var/lib/spacebox }
            - { name: keys, mountPath: /etc/spacebox/keys, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            - { name: tmp, mountPath: /var/tmp }
            {{- with $node.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: state
          hostPath:
            path: {{ $node.hostPath | default (printf "/var/lib/spacebox/%s/%s" .Release.Namespace .Release.Name) | quote }}
            type: DirectoryOrCreate
        - name: keys
          projected:
            defaultMode: 0400
            sources: {{- include "spacebox.keyFile" (list .Values.secrets.clusterKey "cluster-key") | nindent 14 }}
        - { name: tmp, emptyDir: {} }
        {{- with $node.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
