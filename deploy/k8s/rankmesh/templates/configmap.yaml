{{- $installed := lookup "v1" "ConfigMap" .Release.Namespace (include "rankmesh.fullname" .) }}
{{- /* A token that changed with each rendering would let a restarted pod repeat a finished run. */}}
{{- $fresh := ternary (randAlphaNum 20) "rendered" (empty (include "rankmesh.renderOnly" .)) }}
{{- $token := dig "data" "deploymentToken" $fresh $installed -}}
# A container reads these when it starts. They are kept out of the pod template so that scaling restarts no rank.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rankmesh.metadata" (list . "rank" "") | nindent 2 }}
data:
  size: {{ include "rankmesh.size" . | quote }}
  minSize: {{ include "rankmesh.minReplicas" . | quote }}
  startWait: {{ include "rankmesh.startWait" . | quote }}
  deploymentToken: {{ include "rankmesh.text" .Values.deploymentToken | default $token | quote }}
  chunkSize: {{ include "rankmesh.text" .Values.rank.chunkSize | quote }}
  rules: {{ .Values.rank.rules | default "" | toJson }}
