{{- /* What the schema cannot say: values that do not go together. */}}
{{- $isRay := eq .Values.layout "kuberay" }}
{{- if gt (len (include "paradraft.name" .)) 44 }}
{{- fail "The release's name is too long: with -paradraft it may have 44 characters." }}
{{- end }}
{{- if and .Values.sidecar.args (not (include "paradraft.hasSidecar" .)) }}
{{- fail "sidecar.args needs the sidecar layout and a neural drafter." }}
{{- end }}
{{- if and $isRay (gt (int .Values.gateway.replicas) 1) }}
{{- fail "The kuberay layout has one gateway, which owns the actors." }}
{{- end }}
{{- if and $isRay (or .Values.autoscaling.enabled .Values.workers.strategy) }}
{{- fail "autoscaling and workers.strategy need a Deployment, and the kuberay layout has none." }}
{{- end }}
{{- if .Values.autoscaling.enabled }}
{{- if not (and .Values.serviceMonitor.enabled .Values.autoscaling.prometheusUrl) }}
{{- fail "autoscaling needs serviceMonitor.enabled and autoscaling.prometheusUrl." }}
{{- end }}
{{- if lt (int .Values.autoscaling.maxReplicas) (int .Values.workers.replicas) }}
{{- fail "autoscaling.maxReplicas is less than workers.replicas." }}
{{- end }}
{{- end }}
