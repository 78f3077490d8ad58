# These have the Prometheus Operator scrape the daemons of both manifests, under the job name that
# alerts.yaml expects.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ngramd
spec:
  selector:
    matchLabels: {app: ngramd}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {targetLabel: job, replacement: ngramd}
        # Label the instance by node, so that a pod that is replaced does not count as gone.
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ngramd-sidecar
spec:
  selector:
    matchLabels: {ngramd: sidecar}
  podMetricsEndpoints:
    - port: ngramd-metrics
      relabelings:
        - {targetLabel: job, replacement: ngramd}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
