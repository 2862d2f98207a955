{{- if .Values.autoscaling.enabled }}
{{- $scaling := .Values.autoscaling }}
{{- $ours := printf "{namespace=%q,service=%q}" .Release.Namespace (include "paradraft.name" .) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "paradraft.name" . }}-workers
  labels: {{- include "paradraft.workerLabels" . | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ include "paradraft.name" . }}-workers}
  minReplicaCount: {{ .Values.workers.replicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ $scaling.scaleDownSeconds }}}
  triggers:
    {{- /* The queue alone would shrink a deployment that just keeps up. */}}
    {{- range $state, $target := dict "waiting" $scaling.waitingPerReplica "running" $scaling.runningPerReplica }}
    - type: prometheus
      name: {{ $state }}
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $scaling.prometheusUrl }}
        {{- /* Every gateway reports all the verifiers, so their figures must not be added up. */}}
        query: {{ printf "max(sum by (pod) (vllm:num_requests_%s%s))" $state $ours | quote }}
        threshold: {{ quote $target }}
    {{- end }}
{{- end }}
