image:
  # Built from deploy/Containerfile. No image is published, so there is no default.
  repository: ""
  # Empty means the chart's appVersion. A digest wins over either.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The chart creates no Secret. Each of these names a key of one that exists already.
secrets:
  # postgresql://USER:PASSWORD@HOST/DATABASE. For the API and the migration.
  databaseUrl: { name: spacebox, key: database-url }
  # At least 32 random bytes, which encrypt organizations' secrets. For the API alone.
  secretKey: { name: spacebox, key: secret-key }
  # At least 32 random bytes, with which the API and the nodes know each other.
  clusterKey: { name: spacebox, key: cluster-key }

database:
  # The certificates that sslmode=verify-full trusts, if `name` names a ConfigMap.
  authorities: { name: "", key: ca.pem }

storage:
  # s3://BUCKET/PREFIX. Required.
  url: ""
  region: ""
  # For a service other than Amazon's.
  endpoint: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave it empty for IRSA.
  credentialsSecret: ""

# For both roles, by their names in docs/configuration.md. For example, warm_pool_size: 4.
settings: {}

api:
  replicas: 2
  maxUnavailable: 1
  terminationGracePeriodSeconds: 60
  service:
    type: ClusterIP
    port: 8080
    nodePort: 0
    annotations: {}
  resources:
    requests: { cpu: 250m, memory: 256Mi }
    limits: { memory: 1Gi }
  serviceAccountAnnotations: {}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  env: []
  volumes: []
  volumeMounts: []

node:
  # The memory that each node offers to sandboxes.
  capacityMemoryMiB: 8192
  # The pod asks for this much more: for the server, the gateway, base snapshots and the VMMs.
  overheadMemoryMiB: 2048
  # Serve without KVM: ten times slower, and with only the jail between a guest and the machine.
  allowEmulation: false
  # Holds the node's identity, its sandboxes and its cache. Empty means
  # /var/lib/spacebox/NAMESPACE/RELEASE.
  hostPath: ""
  # The time that a node has to move its sandboxes off.
  terminationGracePeriodSeconds: 900
  startupSeconds: 900
  maxUnavailable: 1
  # There is no memory limit: each VM has its own, and reaching the pod's would end them all.
  resources:
    requests: { cpu: 500m }
  serviceAccountAnnotations: {}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  env: []
  volumes: []
  volumeMounts: []

migration:
  activeDeadlineSeconds: 600
  resources:
    requests: { cpu: 100m, memory: 128Mi }
    limits: { memory: 512Mi }

networkPolicy:
  enabled: true
  # The peers that may call the HTTP API. Empty means any.
  clients: []
  # The peers that may reach both roles' HTTP port, for /metrics.
  scrapers: []
  # Egress rules. Empty leaves a role's egress open; otherwise DNS and the other role are added.
  # What a sandbox's own policy allows leaves through its node, so nodeEgress bounds that too.
  apiEgress: []
  nodeEgress: []
