#!/usr/bin/env bash
MODEL=google/gemma-4-31B-it
GPUS=2
WORKLOAD=HumanEval
ALGORITHM=DSpark
DRAFTER=RedHatAI/gemma-4-31B-it-speculator.dspark
METHOD='"method": "dspark"'  # in stock vLLM
EAGLE3=RedHatAI/gemma-4-31B-it-speculator.eagle3
source "$(dirname "$0")/common.sh"
