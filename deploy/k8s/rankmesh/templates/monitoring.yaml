{{- if .Values.podMonitor.enabled }}
{{- $metadata := include "rankmesh.metadata" (list . "rank" "") | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- mergeOverwrite $metadata (dict "labels" (.Values.podMonitor.labels | default dict)) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rankmesh.selector" (list . "rank") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
{{- end }}
{{- if .Values.dashboard.enabled }}
{{- $metadata := include "rankmesh.metadata" (list . "rank" "-dashboard") | fromYaml }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- mergeOverwrite $metadata (pick .Values.dashboard "labels" "annotations") | toYaml | nindent 2 }}
data:
  rankmesh.json: |
    {{- .Files.Get "dashboards/rankmesh.json" | nindent 4 }}
{{- end }}
