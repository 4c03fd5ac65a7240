apiVersion: v2
name: spacebox
description: A microVM for every AI agent's code, on PostgreSQL and S3
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
