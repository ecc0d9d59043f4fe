apiVersion: v2
name: aliquot
description: A Kubernetes DRA driver for NVIDIA GPUs, with enforced memory fractions
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
keywords: [dra, gpu, nvidia, mps, mig]
