# A PostgreSQL and an S3 for trying spacebox out. Their data ends with their pods.
apiVersion: v1
kind: Service
metadata: { name: postgres }
spec:
  selector: { app: postgres }
  ports: [{ port: 5432 }]
---
apiVersion: v1
kind: Pod
metadata:
  name: postgres
  labels: { app: postgres }
spec:
  automountServiceAccountToken: false
  containers:
    - name: postgres
      image: postgres:17
      env:
        - name: POSTGRES_PASSWORD
          valueFrom: { secretKeyRef: { name: spacebox, key: database-password } }
      readinessProbe:
        tcpSocket: { port: 5432 }
---
apiVersion: v1
kind: Service
metadata: { name: s3 }
spec:
  selector: { app: s3 }
  ports: [{ port: 8333 }]
---
apiVersion: v1
kind: Pod
metadata:
  name: s3
  labels: { app: s3 }
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  containers:
    - name: s3
      image: chrislusf/seaweedfs:4.18
      args: [server, -s3, -ip.bind=0.0.0.0, -master.telemetry=false]
      env:
        - name: AWS_ACCESS_KEY_ID
          valueFrom: { secretKeyRef: { name: spacebox, key: AWS_ACCESS_KEY_ID } }
        - name: AWS_SECRET_ACCESS_KEY
          valueFrom: { secretKeyRef: { name: spacebox, key: AWS_SECRET_ACCESS_KEY } }
      readinessProbe:
        tcpSocket: { port: 8333 }
