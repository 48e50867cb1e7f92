# A CPU head, CPU workers for `prepare`, and spot GPU workers that scale from zero. See docs/clusters.md.
# Fill in PROJECT, REGISTRY, BUCKET, and IMAGE_FAMILY: a disk image with Docker and NVIDIA's driver.
cluster_name: rayjobs
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: PROJECT
  region: us-central1
  availability_zone: us-central1-a

auth: {ssh_user: ubuntu}

docker:
  image: REGISTRY/rayjobs:0.1.0
  container_name: rayjobs
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAYJOBS_STORAGE=gs://BUCKET/rayjobs

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}      # so that no worker or trial lands here
    node_config:
      machineType: n2-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/deeplearning-platform-release/global/images/family/IMAGE_FAMILY
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      machineType: n2-standard-16
      disks: *disks
      serviceAccounts: &account      # the one that the launcher makes; workers need it for the bucket
        - email: ray-autoscaler-sa-v1@PROJECT.iam.gserviceaccount.com
          scopes: ["https://www.googleapis.com/auth/cloud-platform"]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      machineType: g2-standard-8
      disks: *disks
      serviceAccounts: *account
      metadata:
        items: [{key: install-nvidia-driver, value: "True"}]
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE}

# Ray's defaults would install a nightly build and open the dashboard to the network.
initialization_commands: []
setup_commands: []
head_setup_commands: [pip install google-api-python-client]
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
