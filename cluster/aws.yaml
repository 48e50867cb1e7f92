# A CPU head, CPU workers for `prepare`, and spot GPU workers that scale from zero. See docs/clusters.md.
# Fill in REGISTRY, BUCKET and PROFILE.
cluster_name: rayjobs
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth: {ssh_user: ubuntu}

docker:
  image: REGISTRY/rayjobs:0.1.0
  container_name: rayjobs
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAYJOBS_STORAGE=s3://BUCKET/rayjobs

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}      # so that no worker or trial lands here
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
      # The head launches nodes, so its profile also needs EC2 and PassRole rights.
      IamInstanceProfile: &profile {Name: PROFILE}
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      InstanceType: c6i.4xlarge
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:A10G": 1}
    node_config:
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile

# Ray's defaults would install a nightly build and open the dashboard to the network.
initialization_commands: []
setup_commands: []
head_setup_commands: [pip install boto3]
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
