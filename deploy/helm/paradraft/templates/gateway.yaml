{{- if ne .Values.layout "kuberay" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "paradraft.name" . }}-gateway
  labels: {{- include "paradraft.gatewayLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "paradraft.gatewayLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "paradraft.podLabels" (list . "gateway") | nindent 8 }}
    spec:
      {{- include "paradraft.pod" (list . "gateway" .Values.gateway) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "paradraft.gatewayLabels" . | nindent 14 }}
      containers:
        - {{- include "paradraft.gateway" . | nindent 10 }}
          args:
            - gateway
            - {{ quote .Values.model }}
            - --host=0.0.0.0
            - --port=8000
            - --verifier-address={{ include "paradraft.name" . }}-workers:50051
            - --drain-seconds={{ .Values.drainSeconds }}
            {{- if include "paradraft.learns" . }}
            - {{ include "paradraft.learnFlag" . }}
            {{- end }}
            {{- range .Values.gateway.args }}
            - {{ quote . }}
            {{- end }}
{{- end }}
