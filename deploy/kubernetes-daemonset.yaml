# One daemon for all the pods of a node. They meet in a folder of the node's /dev/shm, which each
# mounts at NGRAMD_SHM_DIR. So the pods that mount it can read each other's tokens.
# Load both images on the nodes, or replace their names with those in your registry.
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
      terminationGracePeriodSeconds: 300  # For the last save.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      volumes:
        - name: segments
          hostPath: {path: /dev/shm/ngramd, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/ngramd, type: DirectoryOrCreate}
      initContainers:
        - name: folders  # Kubernetes makes them for root alone.
          image: ngramd:local
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "chmod 1777 /run/ngramd && chown 9400:9400 /var/lib/ngramd && chmod 700 /var/lib/ngramd"]
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: segments, mountPath: /run/ngramd}
            - {name: state, mountPath: /var/lib/ngramd}
      containers:
        - name: ngramd
          image: ngramd:local
          imagePullPolicy: IfNotPresent
          env:
            - {name: NGRAMD_SHM_DIR, value: /run/ngramd}
            - {name: NGRAMD_GROUP, value: "9400"}
            - {name: NGRAMD_METRICS_PORT, value: "9400"}
            - name: NGRAMD_METRICS_HOST  # Tenants' names are not served on it.
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: NGRAMD_FLEET
              valueFrom:
                secretKeyRef: {name: ngramd, key: fleet, optional: true}
          ports:
            - {name: metrics, containerPort: 9400}
          resources:  # The worker count and the memory limit follow these. An 8GiB corpus needs 12Gi.
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: segments, mountPath: /run/ngramd}
            - {name: state, mountPath: /var/lib/ngramd}
          # Not `ngramd status`, which also fails on a full disk. A restart would then lose the corpus.
          startupProbe:
            httpGet: {path: /livez, port: 9400}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 450  # The first start compiles, which is slow on a busy node.
          livenessProbe:
            httpGet: {path: /livez, port: 9400}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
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
    - name: segments
      hostPath: {path: /dev/shm/ngramd, type: DirectoryOrCreate}
    - name: shm  # The engine's own, for NCCL and torch.
      emptyDir: {medium: Memory, sizeLimit: 8Gi}
  containers:
    - name: vllm
      image: vllm-with-ngramd:local
      imagePullPolicy: IfNotPresent
      command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
      args:
        - --speculative-config
        - '{"method": "ngramd", "num_speculative_tokens": 8, "speculator_options": {"name": "default"}}'
      env:
        - {name: NGRAMD_SHM_DIR, value: /run/ngramd}
      resources:
        limits: {nvidia.com/gpu: "1"}
      volumeMounts:
        - {name: segments, mountPath: /run/ngramd}
        - {name: shm, mountPath: /dev/shm}
