# This runs ngramd as a sidecar, on Kubernetes 1.29 or later. Build one image with vLLM and ngramd for
# both containers, so that they have the same release of ngramd and the same user.
# Load the image on the nodes, or replace its name with that in your registry.
apiVersion: v1
kind: Pod
metadata:
  name: vllm-with-ngramd
  labels: {ngramd: sidecar}
spec:
  terminationGracePeriodSeconds: 300  # This leaves time to stop the engine and save the corpus.
  volumes:
    - name: segments
      emptyDir: {medium: Memory}
    - name: shm  # The engine keeps its own /dev/shm for NCCL and torch.
      emptyDir: {medium: Memory, sizeLimit: 8Gi}
    - name: state
      emptyDir: {}  # It outlasts the container. A volume claim would outlast the pod too.
  initContainers:
    - name: ngramd
      image: vllm-with-ngramd:local
      imagePullPolicy: IfNotPresent
      restartPolicy: Always  # This makes it a sidecar: the engine starts once it is ready.
      command: [ngramd, start]
      env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}  # The image would otherwise see all GPUs.
        - {name: NGRAMD_SHM_DIR, value: /run/ngramd}
        - {name: NGRAMD_STATE_DIR, value: /var/lib/ngramd}
        - {name: NUMBA_CACHE_DIR, value: /var/lib/ngramd/cache}
        - {name: NGRAMD_METRICS_PORT, value: "9400"}
        - name: NGRAMD_METRICS_HOST  # Metrics on this address omit tenants' names.
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
      ports:
        - {name: ngramd-metrics, containerPort: 9400}
      resources:  # The worker count and the memory limit follow these.
        limits: {cpu: "2", memory: 4Gi}
      volumeMounts:
        - {name: segments, mountPath: /run/ngramd}
        - {name: state, mountPath: /var/lib/ngramd}
      # Do not probe with `ngramd status`. It fails on a full disk, where a restart loses responses.
      # There is no readiness probe, since its failure would take the engine out of service too.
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
