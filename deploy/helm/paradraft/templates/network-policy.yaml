{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "paradraft.name" . }}
  labels: {{- include "paradraft.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "paradraft.labels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "paradraft.labels" . | nindent 14 }}
      {{- if ne .Values.layout "kuberay" }} {{- /* Ray and its actors take any ports. */}}
      ports: [{port: 50051}]
      {{- end }}
  egress:
    - to:
        - podSelector:
            matchLabels: {{- include "paradraft.labels" . | nindent 14 }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range .Values.networkPolicy.egress }}
    - {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "paradraft.name" . }}-clients
  labels: {{- include "paradraft.gatewayLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "paradraft.gatewayLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
