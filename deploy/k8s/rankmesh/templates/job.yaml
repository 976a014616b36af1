{{- if eq .Values.workload "Job" -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "rankmesh.metadata" (list . "rank" "") | nindent 2 }}
spec:
  completionMode: Indexed
  completions: {{ int .Values.replicas }}
  parallelism: {{ int .Values.replicas }}
  {{- range $name, $value := .Values.job }}
  {{- if not (kindIs "invalid" $value) }}
  {{ $name }}: {{ int $value }}
  {{- end }}
  {{- end }}
  # A rank's name must be free before its replacement starts.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    {{- include "rankmesh.pod" . | nindent 4 }}
{{- end }}
