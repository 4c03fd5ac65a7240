# For the cluster in cluster.yaml and the database and bucket in services.yaml.
image:
  repository: spacebox
  tag: latest
  pullPolicy: Never
storage:
  url: s3://spacebox
  region: us-east-1
  endpoint: http://s3:8333
  credentialsSecret: spacebox
settings:
  warm_pool_size: 0
api:
  service: { type: NodePort, nodePort: 30080 }
node:
  capacityMemoryMiB: 2048
  overheadMemoryMiB: 1024
  # A laptop's container engine often has no KVM.
  allowEmulation: true
