version: 1
script: train.py
script_args:
- --steps
- '4'
run_dir: run
dry_run: false
replicas: 2
spare_replicas: 0
ranks_per_replica: 1
lanes: 2
lane_groups: []
deterministic: true
wire_dtype: float32
threads: 1
hosts: 1
address: null
inventory: null
control_group: null
max_restarts: 5
min_replicas: 1
min_replicas_wait_s: 600.0
patience_s: 4.0
timeout_s: 1800.0
once_timeout_s: 21600.0
resume_from: null
skip_steps: []
audit:
  spare_every: 1
  peer_every: 200
checkpoint:
  enabled: true
  dir: null
  every_steps: 2
  keep: 3
  deltas: 7
  memory_dir: /dev/shm
  memory_every_steps: null
chaos:
  faults: []
platform:
  gpus_per_host: null
  hosts_per_rack: 1
  spare_hosts: 0
  reserve: 0.0
health:
  enabled: true
  quarantine_s: 600.0
power:
  budget_w: null
  step_w: 25.0
  state_dir: /run/everstep
slurm:
  options: []
kubernetes:
  image: null
  claim: null
  mount: /shared
  name: null
  namespace: null
  labels: {}
  pod: {}
  container: {}
