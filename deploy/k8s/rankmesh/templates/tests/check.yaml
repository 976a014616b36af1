apiVersion: v1
kind: Pod
metadata:
  {{- include "rankmesh.metadata" (list . "test" "-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "rankmesh.podBasics" . | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  {{- include "rankmesh.fields" (list .Values "nodeSelector" "tolerations") | nindent 2 }}
  containers:
    - name: test
      {{- include "rankmesh.image" (list .Values.image .Chart.AppVersion) | nindent 6 }}
      {{- $ranks := ternary (include "rankmesh.epochSize" .) (include "rankmesh.minReplicas" .) (empty .Values.statefulSet.autoscaled) }}
      {{- if include "rankmesh.drivable" . }}
      command: [rankmesh, check, --ranks, "{{ $ranks }}"]
      {{- else }}
      command: [rankmesh, status, --expect, "{{ $ranks }}", --within, 2m]
      {{- end }}
      env:
        {{- include "rankmesh.jobEnv" . | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
      securityContext: {{ toJson .Values.securityContext }}
      volumeMounts:
        {{- include "rankmesh.jobMounts" . | trim | nindent 8 }}
  volumes:
    {{- include "rankmesh.jobVolumes" . | trim | nindent 4 }}
