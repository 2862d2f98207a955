apiVersion: v2
name: paradraft
description: An OpenAI-compatible LLM server, made faster by parallel speculative decoding
type: application
version: 0.1.0
kubeVersion: ">=1.30.0-0"  # for sidecar containers and the sleep hook
