{{- $installed := lookup "v1" "ConfigMap" .Release.Namespace (include "rankmesh.fullname" .) }}
{{- $token := dig "data" "deploymentToken" (randAlphaNum 20) $installed -}}
# A container reads these when it starts. They are kept out of the pod template so that scaling restarts no rank.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rankmesh.metadata" (list . "rank" "") | nindent 2 }}
data:
  size: {{ include "rankmesh.size" . | quote }}
  minSize: {{ include "rankmesh.minReplicas" . | quote }}
  deploymentToken: {{ include "rankmesh.text" .Values.deploymentToken | default $token | quote }}
  chunkSize: {{ include "rankmesh.text" .Values.rank.chunkSize | quote }}
  rules: {{ .Values.rank.rules | default "" | toJson }}
