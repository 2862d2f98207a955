{{- if ne .Values.layout "kuberay" }}
{{- $drafter := include "paradraft.drafter" . }}
{{- $startupPeriods := div .Values.startupSeconds 10 }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "paradraft.name" . }}-workers
  labels: {{- include "paradraft.workerLabels" . | nindent 4 }}
spec:
  clusterIP: None
  # The gateway checks verifiers itself. A pod is unready while its drafter restarts, yet can serve.
  publishNotReadyAddresses: true
  selector: {{- include "paradraft.workerLabels" . | nindent 4 }}
  ports: [{name: grpc, port: 50051}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "paradraft.name" . }}-workers
  labels: {{- include "paradraft.workerLabels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.workers.replicas }}
  {{- end }}
  strategy: {{ toJson .Values.workers.strategy }}
  {{- /* For the gateway to find a new pod before an old one goes. */}}
  minReadySeconds: 40
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "paradraft.workerLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "paradraft.podLabels" (list . "workers") | nindent 8 }}
    spec:
      {{- include "paradraft.pod" (list . "workers" .Values.workers) | nindent 6 }}
      {{- if include "paradraft.hasSidecar" . }}
      {{- $probe := include "paradraft.workerProbe" (list "drafter" 50052) }}
      initContainers:
        - name: drafter
          restartPolicy: Always  # a sidecar: it starts before the verifier, and stops after it
          {{- include "paradraft.container" . | nindent 10 }}
          args:
            - drafter
            - {{ quote .Values.model }}
            - {{ print "--drafter=" $drafter | quote }}
            - --host=127.0.0.1
            - --port=50052
            {{- range .Values.sidecar.args }}
            - {{ quote . }}
            {{- end }}
          resources: {{ toJson .Values.sidecar.resources }}
          startupProbe: {{- $probe | nindent 12 }}
            failureThreshold: {{ $startupPeriods }}
          livenessProbe: {{- $probe | nindent 12 }}
      {{- end }}
      {{- $probe := include "paradraft.workerProbe" (list "verifier" 50051) }}
      containers:
        - name: verifier
          {{- include "paradraft.container" . | nindent 10 }}
          args:
            - {{ eq .Values.layout "sidecar" | ternary "verifier" "replica" }}
            - {{ quote .Values.model }}
            {{- if eq .Values.layout "one-container" }}
            - {{ print "--drafter=" $drafter | quote }}
            {{- else if include "paradraft.hasSidecar" . }}
            - --drafter-address=127.0.0.1:50052
            {{- else if eq $drafter "none" }}
            - --no-lookup
            {{- end }}
            - --host=0.0.0.0
            - --port=50051
            - --drain-seconds={{ .Values.drainSeconds }}
            {{- if include "paradraft.learns" . }}
            - {{ include "paradraft.learnFlag" . }}
            {{- end }}
            {{- range .Values.workers.args }}
            - {{ quote . }}
            {{- end }}
          ports: [{name: grpc, containerPort: 50051}]
          resources: {{ toJson .Values.workers.resources }}
          startupProbe: {{- $probe | nindent 12 }}
            failureThreshold: {{ $startupPeriods }}
          livenessProbe: {{- $probe | nindent 12 }}
          readinessProbe: {{- $probe | nindent 12 }}
{{- end }}
