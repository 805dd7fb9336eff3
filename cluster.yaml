# pcmil on AWS. Deploy deploy/aws.yaml once, then run `ray up cluster.yaml` in this folder.
# See docs/cluster.md. This file has been tested against a mocked AWS only.
cluster_name: pcmil
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # `ray down` leaves no disk behind to pay for
auth:
  ssh_user: ubuntu

# The launch templates hold the image, the security group, the role and the encrypted disk.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it runs each job's driver and MLflow, and no tasks
    node_config:
      InstanceType: m6i.2xlarge
      LaunchTemplate: {LaunchTemplateName: pcmil-head, Version: $Latest}
  # Of two equal types Ray starts the later in the alphabet, and never falls back to the other.
  # So the first worker is `steady`, on demand, and a job starts even without spot capacity.
  gpu-spot:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g5.4xlarge
      LaunchTemplate: {LaunchTemplateName: pcmil-worker, Version: $Latest}
      InstanceMarketOptions: {MarketType: spot}
  gpu-steady:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g5.4xlarge
      LaunchTemplate: {LaunchTemplateName: pcmil-worker, Version: $Latest}
  cpu-spot:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      InstanceType: m6i.4xlarge
      LaunchTemplate: {LaunchTemplateName: pcmil-worker, Version: $Latest}
      InstanceMarketOptions: {MarketType: spot}
  cpu-steady:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 16}
    node_config:
      InstanceType: m6i.4xlarge
      LaunchTemplate: {LaunchTemplateName: pcmil-worker, Version: $Latest}

initialization_commands:
  - cloud-init status --wait || true # it holds apt's lock, and exits with 2 on a mere warning
  - sudo apt-get -qq update && sudo apt-get -qq -o DPkg::Lock::Timeout=600 install python3-venv
  - >-
    aws ssm get-parameter --name /pcmil/mlflow-copy --query Parameter.Value --output text
    > ~/.pcmil/mlflow-copy

# From here on, cluster.yaml and cluster-lab.yaml are the same.
auth_mode: token

# Named one by one, so that no slide or result that lies in the checkout is copied.
file_mounts:
  ~/.pcmil/src/pcmil: ./pcmil
  ~/.pcmil/src/sweeps: ./sweeps
  ~/.pcmil/src/recipes: ./recipes
  ~/.pcmil/src/deploy: ./deploy
  ~/.pcmil/src/pyproject.toml: ./pyproject.toml
  ~/.pcmil/src/README.md: ./README.md
  ~/.pcmil/hf-token: ~/.cache/huggingface/token # from `hf auth login`; it may be empty
cluster_synced_files: [~/.pcmil/versions.txt]
rsync_exclude: [__pycache__]

setup_commands: []
head_setup_commands:
  - bash ~/.pcmil/src/deploy/install.sh head
worker_setup_commands:
  - bash ~/.pcmil/src/deploy/install.sh worker

head_start_ray_commands:
  - source ~/.pcmil/src/deploy/env.sh && ray stop
  - >-
    source ~/.pcmil/src/deploy/env.sh && ray start --head --port=6379
    --include-dashboard=true --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - source ~/.pcmil/src/deploy/env.sh && python -P -m pcmil.cluster.mlflow_server start
worker_start_ray_commands:
  - source ~/.pcmil/src/deploy/env.sh && ray stop
  - source ~/.pcmil/src/deploy/env.sh && ray start --address=$RAY_HEAD_IP:6379
