# `evalray serve` on KubeRay, with its blocklist in Redis.
# It needs an image, volume.yaml and two secrets: see docs/guides/clusters.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: evalray-server
spec:
  # `args` are the flags of `evalray serve`. Ray logs them, so keys and passwords go in `env`.
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: evalray
        import_path: evalray.serve:build
        route_prefix: /
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          protect: example:news
          blocklist: redis://evalray-redis:6379/0
          method: ["memfree:n=12"]
          workers: "1:4"
  rayClusterConfig:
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
      # With no CPUs and no GPUs, the head is given no work.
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
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              env: &env
                - name: EVALRAY_API_KEY
                  valueFrom: {secretKeyRef: {name: evalray-server, key: api_key}}
                - name: EVALRAY_ADMIN_KEY
                  valueFrom: {secretKeyRef: {name: evalray-server, key: admin_key}}
                - name: EVALRAY_REDIS_PASSWORD
                  valueFrom: {secretKeyRef: {name: evalray-server, key: redis_password}}
                # Holds a copy of the blocklist, so that a replica can start while Redis is down.
                - {name: EVALRAY_CACHE, value: /data/cache}
                # No GPU is in sight while the groups are at zero.
                - {name: EVALRAY_DEVICE, value: cuda}
                # The groups below, which Ray does not show to a job. Keep the two in step.
                - name: EVALRAY_NODE_TYPES
                  value: |
                    gpu: {resources: {CPU: 6, GPU: 1}, max_workers: 4}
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
        maxReplicas: 4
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
                ports: [{name: serve, containerPort: 8000}]
                env: *env
                volumeMounts: *mounts
            volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: evalray-redis
spec:
  clusterIP: None
  selector: {app: evalray-redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: evalray-redis
spec:
  serviceName: evalray-redis
  replicas: 1
  selector:
    matchLabels: {app: evalray-redis}
  template:
    metadata:
      labels: {app: evalray-redis}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4-bookworm
          # A write that is lost or evicted would leave a text unprotected.
          args: [
            redis-server, --appendonly, "yes", --appendfsync, always,
            --maxmemory, 2gb, --maxmemory-policy, noeviction, --requirepass, $(REDISCLI_AUTH),
          ]
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: evalray-server, key: redis_password}}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            exec: {command: [sh, -c, redis-cli ping | grep -q PONG]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 250m, memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 10Gi}}
