# Without Ray. On each node with two 80 GB A100s, Qwen3-30B-A3B spans both GPUs and its drafter
# shares the second. Kubernetes gives a GPU to one container, so they run in the same one.
image: {tag: cuda}
model: Qwen/Qwen3-30B-A3B
drafter: RedHatAI/Qwen3-30B-A3B-speculator.dflash
layout: one-container
startupSeconds: 3600

workers:
  args:
    - --engine=vllm
    - --tensor-parallel-size=2
    - --transport=nccl
    - --max-model-len=16384
    - --max-num-seqs=128
  resources:
    requests: {cpu: 12, memory: 96Gi, nvidia.com/gpu: 2}
    limits: {cpu: 12, memory: 96Gi, nvidia.com/gpu: 2}
  sharedMemory: 8Gi
  strategy:  # a new pod may find no GPUs until an old one has gone
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]

autoscaling:
  runningPerReplica: 96

learning:  # once it is enabled. Both GPUs are taken, so it trains on the CPU
  volume: {size: 64Gi}
  trainer:
    resources:
      requests: {cpu: 8, memory: 48Gi}
      limits: {cpu: 8, memory: 48Gi}
