{{- define "paradraft.name" -}}
{{- contains "paradraft" .Release.Name | ternary .Release.Name (print .Release.Name "-paradraft") -}}
{{- end }}

{{- define "paradraft.secretName" -}}
{{- .Values.existingSecret | default (include "paradraft.name" .) -}}
{{- end }}

{{- define "paradraft.labels" -}}
app.kubernetes.io/name: paradraft
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "paradraft.gatewayLabels" -}}
{{ include "paradraft.labels" . }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "paradraft.workerLabels" -}}
{{ include "paradraft.labels" . }}
app.kubernetes.io/component: workers
{{- end }}

{{- define "paradraft.trainerLabels" -}}
{{ include "paradraft.labels" . }}
app.kubernetes.io/component: trainer
{{- end }}

{{- define "paradraft.drafter" -}}
{{- $isDefault := eq .Values.model "HuggingFaceTB/SmolLM2-135M-Instruct" -}}
{{- .Values.drafter | default (ternary "bundled" "lookup" $isDefault) -}}
{{- end }}

{{- define "paradraft.hasSidecar" -}}
{{- $isNeural := not (has (include "paradraft.drafter" .) (list "lookup" "none")) -}}
{{- if and $isNeural (eq .Values.layout "sidecar") }}true{{ end -}}
{{- end }}
