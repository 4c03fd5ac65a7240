# Kind's machines are privileged containers, so they have the host's /dev/kvm and /dev/net/tun.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: spacebox
nodes:
  - role: control-plane
    extraPortMappings:
      - { containerPort: 30080, hostPort: 8080, listenAddress: 127.0.0.1 }
  - role: worker
  - role: worker
