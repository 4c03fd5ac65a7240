# EKS with RDS, S3 and IRSA. Replace the repository, the bucket, the region, the roles and the
# VPC's range.
image:
  repository: your-registry/spacebox

# The Secret's database-url names the RDS endpoint, and ends in ?sslmode=verify-full.
database:
  authorities: { name: rds-ca, key: global-bundle.pem }

# No credentials: each ServiceAccount's role has the policy in s3-policy.json.
storage:
  url: s3://your-bucket/spacebox
  region: us-east-1

api:
  replicas: 3
  serviceAccountAnnotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/spacebox-api
  resources:
    requests: { cpu: "1", memory: 512Mi }
    limits: { memory: 2Gi }
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: topology.kubernetes.io/zone
            labelSelector:
              matchLabels:
                app.kubernetes.io/name: spacebox
                app.kubernetes.io/component: api

# A node group of its own, with KVM, labelled and tainted spacebox=node. Sized for c6i.metal.
node:
  capacityMemoryMiB: 204800
  overheadMemoryMiB: 32768
  nodeSelector: { spacebox: node }
  tolerations:
    - { key: spacebox, value: node, effect: NoSchedule }
  priorityClassName: system-node-critical
  serviceAccountAnnotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/spacebox-node
  resources:
    requests: { cpu: "120" }

networkPolicy:
  apiEgress:
    # RDS.
    - to: [{ ipBlock: { cidr: 10.0.0.0/16 } }]
      ports: [{ port: 5432 }]
    # S3 and STS.
    - ports: [{ port: 443 }]
  nodeEgress:
    # S3, STS, registries and what sandboxes are allowed, but neither the VPC nor instance metadata.
    # Add the addresses of any interface endpoints for S3 or STS.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
