# pcmil on a lab's own machines. Fill in the four values below, then run
# `ray up cluster-lab.yaml` in this folder. See docs/cluster.md.
cluster_name: pcmil-lab

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]
auth:
  ssh_user: pcmil
  ssh_private_key: ~/.ssh/pcmil # it is copied to the head, so make one for this alone

initialization_commands: []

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
