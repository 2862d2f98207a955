#!/usr/bin/env bash
MODEL=Qwen/Qwen3-30B-A3B
GPUS=2
WORKLOAD=HumanEval
ALGORITHM=DFlash
DRAFTER=RedHatAI/Qwen3-30B-A3B-speculator.dflash
METHOD='"method": "dflash"'  # in stock vLLM
EAGLE3=RedHatAI/Qwen3-30B-A3B-speculator.eagle3
source "$(dirname "$0")/common.sh"
