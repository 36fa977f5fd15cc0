apiVersion: v2
name: qmm
description: A gRPC service for quantized matmul, with one replica for each GPU
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
