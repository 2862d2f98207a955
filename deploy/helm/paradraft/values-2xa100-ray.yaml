# The reference deployment. On each node with two 80 GB A100s, Qwen3-8B has one GPU and its
# drafter the other. Both are Ray actors, and hidden states go between them by NCCL.
image: {tag: cuda}
model: Qwen/Qwen3-8B
drafter: RedHatAI/Qwen3-8B-speculator.peagle
layout: kuberay
startupSeconds: 1800

workers:
  args:
    - --engine=vllm
    - --transport=nccl
    - --drafter-device=cuda:1
    - --threads=8
    - --max-model-len=16384
    - --max-num-seqs=128
  resources:
    requests: {cpu: 12, memory: 64Gi, nvidia.com/gpu: 2}
    limits: {cpu: 12, memory: 64Gi, nvidia.com/gpu: 2}
  sharedMemory: 8Gi
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]

learning:  # once it is enabled
  volume: {size: 64Gi}
