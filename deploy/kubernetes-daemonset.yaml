# This runs one daemon for all the pods of a node. Each mounts the same folder of the node's /dev/shm
# at NGRAMD_SHM_DIR, so those pods can read each other's tokens.
# Load both images on the nodes, or replace their names with those in your registry.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ngramd
spec:
  selector:
    matchLabels: {app: ngramd}
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # Two daemons cannot share a name or a state folder.
  template:
    metadata:
      labels: {app: ngramd}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 300  # This leaves time to save the corpus.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      volumes:
        - name: segments
          hostPath: {path: /dev/shm/ngramd, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/ngramd, type: DirectoryOrCreate}
      initContainers:
        - name: folders  # Kubernetes creates both folders writable by root only.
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
            - name: NGRAMD_METRICS_HOST  # Metrics on this address omit tenants' names.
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
          # Do not probe with `ngramd status`. It fails on a full disk, where a restart loses responses.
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
# This engine uses the daemon. Build its image with vLLM and the same release of ngramd.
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
    - name: shm  # The engine keeps its own /dev/shm for NCCL and torch.
      emptyDir: {medium: Memory, sizeLimit: 8Gi}
  containers:
    - name: vllm
      image: vllm-with-ngramd:local
      imagePullPolicy: IfNotPresent
      command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
      args:
        - --speculative-config
        - '{"method": "ngramd", "num_speculative_tokens": 32, "speculator_options": {"name": "default"}}'
      env:
        - {name: NGRAMD_SHM_DIR, value: /run/ngramd}
      resources:
        limits: {nvidia.com/gpu: "1"}
      volumeMounts:
        - {name: segments, mountPath: /run/ngramd}
        - {name: shm, mountPath: /dev/shm}
