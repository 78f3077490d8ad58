# ngramd as a sidecar (Kubernetes 1.29 or later). Both containers use one image of your own, which
# holds vLLM and ngramd, so that they share a wire version, and both run as the same user.
apiVersion: v1
kind: Pod
metadata:
  name: vllm-with-ngramd
spec:
  volumes:
    - name: shm
      emptyDir: {medium: Memory}
    - name: state
      emptyDir: {}  # It outlasts the container. A volume claim would outlast the pod too.
  initContainers:
    - name: ngramd
      image: vllm-with-ngramd
      restartPolicy: Always  # This makes it a sidecar: the engine starts once it is healthy.
      command: [ngramd, start]
      env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}  # The image's own setting is all GPUs.
        - {name: NGRAMD_STATE_DIR, value: /var/lib/ngramd}
        - {name: NUMBA_CACHE_DIR, value: /var/lib/ngramd/cache}
        - {name: NGRAMD_METRICS_PORT, value: "9400"}
        - {name: NGRAMD_METRICS_HOST, value: "0.0.0.0"}
      ports:
        - {name: ngramd-metrics, containerPort: 9400}
      resources:  # The worker count and the memory limit follow these.
        limits: {cpu: "2", memory: 4Gi}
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
        failureThreshold: 3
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
