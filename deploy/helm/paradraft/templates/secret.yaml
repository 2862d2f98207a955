{{- if not .Values.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "paradraft.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "paradraft.name" . }}
  labels: {{- include "paradraft.labels" . | nindent 4 }}
data:
  {{- range list "api-key" "admin-key" "worker-token" "auth_token" }}
  {{ . }}: {{ dig "data" . (randAlphaNum 48 | b64enc) $installed | quote }}
  {{- end }}
{{- end }}
