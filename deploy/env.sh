# The environment of Ray, MLflow and every job on a node. It is sourced, not run.
export PATH="$HOME/.pcmil/venv/bin:$PATH"
export HF_TOKEN_PATH="$HOME/.pcmil/hf-token"
export MLFLOW_TRACKING_URI=http://127.0.0.1:5000
export PCMIL_CLUSTER_CONFIG="$HOME/ray_bootstrap_config.yaml"

# The second autoscaler takes a lab's head for a worker, and so never starts the real ones.
export RAY_enable_autoscaler_v2=0

# With statistics off Ray still sends one report, so it goes to a port where nothing listens.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
export MLFLOW_DISABLE_TELEMETRY=true HF_HUB_DISABLE_TELEMETRY=1

# The launcher sets these for its own shells, and a job's driver would inherit them.
unset OMP_NUM_THREADS PYTHONWARNINGS
ulimit -Sn 65536 2>/dev/null || ulimit -Sn hard
