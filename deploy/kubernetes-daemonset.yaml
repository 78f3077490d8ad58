# One daemon for all the pods of a node. They meet in a folder of the node's /dev/shm, which each
# mounts as its own /dev/shm. So the pods that mount it can read each other's tokens.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ngramd
spec:
  selector:
    matchLabels: {app: ngramd}
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # Two cannot share a name or a state folder.
  template:
    metadata:
      labels: {app: ngramd}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120  # For the last save.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      volumes:
        - name: shm
          hostPath: {path: /dev/shm/ngramd, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/ngramd, type: DirectoryOrCreate}
      initContainers:
        - name: folders  # Kubernetes makes them for root alone.
          image: ngramd
          command: [sh, -c, "chmod 1777 /dev/shm && chown 9400:9400 /var/lib/ngramd && chmod 700 /var/lib/ngramd"]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: state, mountPath: /var/lib/ngramd}
      containers:
        - name: ngramd
          image: ngramd
          env:
            - {name: NGRAMD_GROUP, value: "9400"}
            - {name: NGRAMD_METRICS_PORT, value: "9400"}
            - {name: NGRAMD_METRICS_HOST, value: "0.0.0.0"}
            - name: NGRAMD_FLEET
              valueFrom:
                secretKeyRef: {name: ngramd, key: fleet, optional: true}
          ports:
            - {name: metrics, containerPort: 9400}
          resources:  # The worker count and the memory limit follow these.
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: state, mountPath: /var/lib/ngramd}
          startupProbe:
            exec: {command: [ngramd, status]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 450  # The first start compiles, which is slow on a busy node.
          livenessProbe:  # Slower than the supervisor, which replaces a stalled worker by itself.
            exec: {command: [ngramd, status]}
            periodSeconds: 10
            timeoutSeconds: 5
---
# An engine that uses it. Its image is your own, with vLLM and the same release of ngramd.
apiVersion: v1
kind: Pod
metadata:
  name: vllm
spec:
  securityContext:
    supplementalGroups: [9400]
  volumes:
    - name: shm
      hostPath: {path: /dev/shm/ngramd, type: DirectoryOrCreate}
  containers:
    - name: vllm
      image: vllm-with-ngramd
      command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
      args:
        - --speculative-config
        - '{"method": "ngramd", "num_speculative_tokens": 8, "speculator_options": {"name": "default"}}'
      resources:
        limits: {nvidia.com/gpu: "1"}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
