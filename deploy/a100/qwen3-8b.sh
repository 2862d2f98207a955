#!/usr/bin/env bash
MODEL=Qwen/Qwen3-8B
GPUS=1
WORKLOAD=GSM8K
ALGORITHM=P-EAGLE
DRAFTER=RedHatAI/Qwen3-8B-speculator.peagle
METHOD='"method": "eagle3", "parallel_drafting": true'  # in stock vLLM
EAGLE3=RedHatAI/Qwen3-8B-speculator.eagle3
if [[ ${1:-} == bench ]]; then
  DRAFTERS_VLLM=${VLLM_033:?give the vllm command of release 0.33.0, the last with P-EAGLE}
fi
source "$(dirname "$0")/common.sh"
