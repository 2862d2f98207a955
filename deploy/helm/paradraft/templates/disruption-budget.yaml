{{- if .Values.disruptionBudget.enabled }}
{{- $isRay := eq .Values.layout "kuberay" }}
{{- $maxUnavailable := .Values.disruptionBudget.maxUnavailable }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "paradraft.name" . }}-workers
  labels: {{- include "paradraft.workerLabels" . | nindent 4 }}
spec:
  {{- if $isRay }}
  {{- /* Kubernetes cannot read a RayCluster's size, which maxUnavailable needs. */}}
  minAvailable: {{ sub .Values.workers.replicas $maxUnavailable | max 0 }}
  {{- else }}
  maxUnavailable: {{ $maxUnavailable }}
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "paradraft.workerLabels" . | nindent 6 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "paradraft.name" . }}-gateway
  labels: {{- include "paradraft.gatewayLabels" . | nindent 4 }}
spec:
  {{- if $isRay }}
  minAvailable: {{ sub 1 $maxUnavailable | max 0 }}
  {{- else }}
  maxUnavailable: {{ $maxUnavailable }}
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "paradraft.gatewayLabels" . | nindent 6 }}
{{- end }}
