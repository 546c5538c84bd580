# One run, on a cluster that lasts as long as it does.
# It needs an image, volume.yaml and a secret: see docs/guides/clusters.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: evalray-takedown
spec:
  entrypoint: >-
    evalray takedown --model HuggingFaceTB/SmolLM2-135M-Instruct --data example:news
    --prompt-style plain --method none --method memfree:n=6 --workers 1:8
  # Each further try gets a new cluster, and resumes the run from the volume.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: evalray-ray}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      # With no CPUs and no GPUs, the head is given no work. It runs the job's driver.
      rayStartParams: {num-cpus: "0", num-gpus: "0", dashboard-host: 0.0.0.0}
      template:
        metadata:
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              # Yours, from docker/Dockerfile. Every pod runs the same one, so that versions agree.
              image: &image registry.example.com/evalray:0.1.0-cuda
              securityContext: *container-security
              resources:
                requests: {cpu: "2", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              env: &env
                - {name: EVALRAY_OUTPUT_ROOT, value: /data}
                # No GPU is in sight while the groups are at zero.
                - {name: EVALRAY_DEVICE, value: cuda}
                # The groups below, which Ray does not show to a job. Keep the two in step.
                - name: EVALRAY_NODE_TYPES
                  value: |
                    gpu: {resources: {CPU: 6, GPU: 1}, max_workers: 8}
                    cpu: {resources: {CPU: 6}, max_workers: 8}
                - {name: HF_HOME, value: /data/huggingface}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: evalray-hub, key: token, optional: true}}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              volumeMounts: &mounts
                - {name: data, mountPath: /data}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes: &volumes
            - {name: data, persistentVolumeClaim: {claimName: evalray-data}}
            - {name: shared-memory, emptyDir: {medium: Memory}}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        replicas: 0
        rayStartParams: {}
        template:
          spec:
            securityContext: *pod-security
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: *image
                securityContext: *container-security
                resources:
                  limits: {cpu: "6", memory: 28Gi, nvidia.com/gpu: "1"}
                env: *env
                volumeMounts: *mounts
            volumes: *volumes
      - groupName: cpu
        minReplicas: 0
        maxReplicas: 8
        replicas: 0
        rayStartParams: {num-gpus: "0"}
        template:
          spec:
            securityContext: *pod-security
            containers:
              - name: ray
                image: *image
                securityContext: *container-security
                resources:
                  limits: {cpu: "6", memory: 12Gi}
                env: *env
                volumeMounts: *mounts
            volumes: *volumes
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: *pod-security
      containers:
        - name: submitter
          image: *image
          securityContext: *container-security
          resources:
            limits: {cpu: "1", memory: 1Gi}
