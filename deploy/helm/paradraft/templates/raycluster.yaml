{{- if eq .Values.layout "kuberay" }}
{{- /* Ray outlasts the gateway's drain, when all pods are stopped together. */}}
{{- $outlast := add (include "paradraft.pauseSeconds" .) .Values.drainSeconds }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "paradraft.name" . }}-ray
  labels: {{- include "paradraft.labels" . | nindent 4 }}
data:
  # Without this file Ray asks the clouds' metadata services about its host.
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "paradraft.name" . }}
  labels: {{- include "paradraft.labels" . | nindent 4 }}
spec:
  rayVersion: {{ quote .Values.kuberay.rayVersion }}
  authOptions:
    mode: token
    secretName: {{ include "paradraft.secretName" . | quote }}
  upgradeStrategy: {type: Recreate}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      num-gpus: "0"
      object-store-memory: "100000000"  # no tokens or tensors go through Ray
    template:
      metadata:
        labels: {{- include "paradraft.podLabels" (list . "gateway") | nindent 10 }}
      spec:
        {{- include "paradraft.pod" (list . "gateway" .Values.gateway) | nindent 8 }}
        shareProcessNamespace: true  # a driver finds its node by the raylet's process
        containers:
          - name: ray-head
            {{- include "paradraft.container" . | nindent 12 }}
              - {{ include "paradraft.noGpus" . }}
            resources: {{ toJson .Values.kuberay.headResources }}
            lifecycle:
              preStop: {sleep: {seconds: {{ $outlast }}}}
          # It joins as a driver on this node, through the sockets in /tmp/ray.
          - {{- include "paradraft.gateway" . | nindent 12 }}
            args:
              - serve
              - {{ quote .Values.model }}
              - {{ print "--drafter=" (include "paradraft.drafter" .) | quote }}
              - --host=0.0.0.0
              - --port=8000
              - --ray-address=127.0.0.1:6379
              - --replicas={{ .Values.workers.replicas }}
              - --drain-seconds={{ .Values.drainSeconds }}
              {{- if include "paradraft.learns" . }}
              - {{ include "paradraft.learnFlag" . }}
              - --learn-device={{ .Values.learning.trainer.device }}
              {{- end }}
              {{- range concat .Values.gateway.args .Values.workers.args }}
              - {{ quote . }}
              {{- end }}
  workerGroupSpecs:
    - groupName: workers
      replicas: {{ .Values.workers.replicas }}
      minReplicas: {{ .Values.workers.replicas }}
      maxReplicas: {{ .Values.workers.replicas }}
      rayStartParams:
        object-store-memory: "100000000"
      template:
        metadata:
          labels: {{- include "paradraft.podLabels" (list . "workers") | nindent 12 }}
        spec:
          {{- include "paradraft.pod" (list . "workers" .Values.workers) | nindent 10 }}
          containers:
            - name: ray-worker
              {{- include "paradraft.container" . | nindent 14 }}
              resources: {{ toJson .Values.workers.resources }}
              lifecycle:
                preStop: {sleep: {seconds: {{ $outlast }}}}
{{- end }}
