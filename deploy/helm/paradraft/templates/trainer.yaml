{{- if and (include "paradraft.learns" .) (ne .Values.layout "kuberay") }}
{{- $trainer := .Values.learning.trainer }}
{{- $probe := include "paradraft.workerProbe" (list "trainer" 50053) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "paradraft.name" . }}-trainer
  labels: {{- include "paradraft.trainerLabels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # a folder takes one trainer at a time
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "paradraft.trainerLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "paradraft.podLabels" (list . "trainer") | nindent 8 }}
    spec:
      {{- include "paradraft.pod" (list . "trainer" $trainer) | nindent 6 }}
      containers:
        - name: trainer
          {{- include "paradraft.container" . | nindent 10 }}
            {{- if eq $trainer.device "cpu" }}
            - {{ include "paradraft.noGpus" . }}
            {{- end }}
          args:
            - trainer
            - {{ quote .Values.model }}
            - {{ include "paradraft.learnFlag" . }}
            - --learn-device={{ $trainer.device }}
            - --dedicated  # its resources are its own
            - --verifier-address={{ include "paradraft.name" . }}-workers:50051
            - --host=127.0.0.1  # only its probes call it
            - --port=50053
            {{- range $trainer.args }}
            - {{ quote . }}
            {{- end }}
          resources: {{ toJson $trainer.resources }}
          startupProbe: {{- $probe | nindent 12 }}
            failureThreshold: {{ div .Values.startupSeconds 10 }}
          livenessProbe: {{- $probe | nindent 12 }}
{{- end }}
