apiVersion: v1
kind: Service
metadata:
  name: {{ include "paradraft.name" . }}
  labels: {{- include "paradraft.gatewayLabels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "paradraft.gatewayLabels" . | nindent 4 }}
  ports: [{name: http, port: {{ .Values.service.port }}, targetPort: http}]
