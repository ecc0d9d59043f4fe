"""End-to-end tests, benchmarks and the demo, all on a real Kubernetes cluster."""
