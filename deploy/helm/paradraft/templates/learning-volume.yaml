{{- if and (include "paradraft.learns" .) (not .Values.learning.volume.existingClaim) }}
{{- $volume := .Values.learning.volume }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "paradraft.learningClaim" . }}
  labels: {{- include "paradraft.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # learned drafters cannot be downloaded again
spec:
  accessModes: [{{ $volume.accessMode }}]
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $volume.size }}}
{{- end }}
