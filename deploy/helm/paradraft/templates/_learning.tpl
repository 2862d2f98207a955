{{/* An upgrade with --reuse-values may have no `learning` at all. */}}
{{- define "paradraft.learns" -}}
{{- if (.Values.learning).enabled }}true{{ end -}}
{{- end }}

{{- define "paradraft.learnsOnOneNode" -}}
{{- if and (include "paradraft.learns" .) (eq .Values.learning.volume.accessMode "ReadWriteOnce") }}true{{ end -}}
{{- end }}

{{- define "paradraft.learningClaim" -}}
{{- .Values.learning.volume.existingClaim | default (print (include "paradraft.name" .) "-learning") -}}
{{- end }}

{{/* Not the volume's root, which others may read. The services make this folder private. */}}
{{- define "paradraft.learnFlag" -}}
--learn=/learning/{{ .Values.learning.folder }}
{{- end }}

{{/* A pod's labels. Takes the root context and the component. */}}
{{- define "paradraft.podLabels" -}}
{{ include "paradraft.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- if include "paradraft.learns" (first .) }}
paradraft/learning: "true"
{{- end }}
{{- end }}

{{/*
Keeps the pods on the one node that a ReadWriteOnce volume allows. The others wait for a worker,
so that the node has room for it. A worker joins whichever pod still holds the volume, and is free
to choose when none does. Takes the root context and the component.
*/}}
{{- define "paradraft.besideTheVolume" -}}
{{- $wanted := include "paradraft.podLabels" (list (first .) "workers") | fromYaml }}
{{- if eq (last .) "workers" }}
{{- $wanted = omit $wanted "app.kubernetes.io/component" }}
{{- end -}}
podAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    - topologyKey: kubernetes.io/hostname
      labelSelector: {matchLabels: {{ toJson $wanted }}}
{{- end }}

{{/* How many GPUs a container's resources give it. A claim does not say, so it passes for any. */}}
{{- define "paradraft.numGpus" -}}
{{- $count := empty .claims | ternary 0 1000 }}
{{- range $name, $limit := .limits }}
{{- if hasPrefix "nvidia.com/" $name }}{{ $count = add $count $limit }}{{ end }}
{{- end }}
{{- $count -}}
{{- end }}
