# A cluster of plain EC2 machines, whose workers scale from zero: `ray up deploy/ray-up.yaml`.
# Fill in the image, the bucket and the machine image first: see docs/guides/clusters.md.
cluster_name: evalray
# `ray up` copies your ~/.ray/auth_token to every node.
auth_mode: token
max_workers: 16
idle_timeout_minutes: 2

provider: {type: aws, region: us-west-2, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}

docker:
  # Yours, from docker/Dockerfile. Every node runs the same one, so that versions agree.
  image: registry.example.com/evalray:0.1.0-cuda
  container_name: evalray
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_USAGE_STATS_ENABLED=0
    # No GPU is in sight while the workers are at zero.
    - --env EVALRAY_DEVICE=cuda
    - --env HF_TOKEN_PATH=/home/ray/hub_token
  # No machine's disk lasts, so runs go to S3. Only the head writes there.
  head_run_options:
    - --env EVALRAY_OUTPUT_ROOT=s3://BUCKET/evalray

# For gated models: {~/hub_token: ~/.cache/huggingface/token}
file_mounts: {}

head_node_type: head
available_node_types:
  head:
    # With no CPUs and no GPUs, the head is given no work. It runs the job's driver.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # An Ubuntu image with Docker, the NVIDIA Container Toolkit and a driver for CUDA 13.
      ImageId: &machine-image ami-REPLACE
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:A10G": 1}
    docker: {worker_run_options: [--gpus all]}
    node_config:
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *machine-image
      BlockDeviceMappings: *disk
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8}
    node_config:
      InstanceType: m6i.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *machine-image
      BlockDeviceMappings: *disk

# The image has everything, and Ray's defaults would install more.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  # `ray up` overrides RAY_USAGE_STATS_ENABLED here with your own machine's choice.
  - >-
    ray start --head --port=6379 --num-cpus=0 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
