# For the Prometheus Operator. Apply it in Aliquot's namespace, or set monitoring.podMonitor.enabled in the chart.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: aliquot
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: aliquot
      app.kubernetes.io/component: plugin
  podMetricsEndpoints:
    - port: http
      interval: 30s
      # `namespace` and `pod` are the tenant's, and a whole GPU's series have neither.
      honorLabels: true
      relabelings:
        - {action: labeldrop, regex: namespace|pod|container|endpoint}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
