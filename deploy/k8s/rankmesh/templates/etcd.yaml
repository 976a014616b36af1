{{- if not .Values.etcd.external.endpoints }}
{{- $etcd := .Values.etcd }}
{{- $name := print (include "rankmesh.fullname" .) "-etcd" }}
{{- $scheme := include "rankmesh.etcd.scheme" . }}
{{- $domain := include "rankmesh.etcd.domain" . }}
{{- $selector := include "rankmesh.selector" (list . "etcd") }}
{{- $members := list }}
{{- range until (int $etcd.replicas) }}
{{- $members = append $members (printf "%s-%d=%s://%s-%d.%s:2380" $name . $scheme $name . $domain) }}
{{- end }}
{{- $renderOnly := include "rankmesh.renderOnly" . }}
{{- if $renderOnly -}}
# The cluster refuses a change of members. Pods that are added all the same are not in this list, and so cannot
# start a second etcd.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rankmesh.metadata" (list . "etcd" "-etcd-members") | nindent 2 }}
  annotations:
    argocd.argoproj.io/sync-wave: "-1"
immutable: true
data:
  members: {{ join "," $members }}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "rankmesh.metadata" (list . "etcd" "-etcd") | nindent 2 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: client, port: 2379, appProtocol: tcp}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rankmesh.metadata" (list . "etcd" "-etcd-members") | nindent 2 }}
spec:
  clusterIP: None
  # No member is ready until it has found the others.
  publishNotReadyAddresses: true
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: client, port: 2379, appProtocol: tcp}
    - {name: peer, port: 2380, appProtocol: tcp}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rankmesh.metadata" (list . "etcd" "-etcd") | nindent 2 }}
  annotations:
    rankmesh/members: {{ int $etcd.replicas }} over {{ $scheme }}
spec:
  replicas: {{ int $etcd.replicas }}
  serviceName: {{ $name }}-members
  podManagementPolicy: Parallel
  {{- if and $renderOnly (not (include "rankmesh.etcd.ownImage" .)) }}
  # The image below follows the ranks'. Members stay as they were first applied, even if replaced.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {partition: 3}}
  {{- end }}
  # The keys mean nothing without the release, and a new one may have other members.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rankmesh.podLabels" (list . "etcd") | nindent 8 }}
      {{- with $etcd.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "rankmesh.podBasics" . | nindent 6 }}
      automountServiceAccountToken: false
      {{- include "rankmesh.fields" (list $etcd "nodeSelector" "tolerations" "affinity" "priorityClassName") | nindent 6 }}
      {{- if not $etcd.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- $selector | nindent 20 }}
      {{- end }}
      containers:
        - name: etcd
          {{- include "rankmesh.etcd.image" . | nindent 10 }}
          command: [rankmesh, etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/var/lib/etcd/data
            - --listen-client-urls={{ $scheme }}://0.0.0.0:2379
            - --advertise-client-urls={{ $scheme }}://$(POD_NAME).{{ $domain }}:2379
            - --listen-peer-urls={{ $scheme }}://0.0.0.0:2380
            - --initial-advertise-peer-urls={{ $scheme }}://$(POD_NAME).{{ $domain }}:2380
            - --initial-cluster={{ ternary (join "," $members) "$(MEMBERS)" (empty $renderOnly) }}
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --auto-compaction-mode=periodic
            - --auto-compaction-retention={{ $etcd.compactionRetention }}
            - --enable-grpc-gateway=false
            - --log-level=warn
            {{- if $etcd.tls.enabled }}
            {{- range list "" "peer-" }}
            - --{{ . }}cert-file=/etc/rankmesh/etcd-tls/tls.crt
            - --{{ . }}key-file=/etc/rankmesh/etcd-tls/tls.key
            - --{{ . }}trusted-ca-file=/etc/rankmesh/etcd-tls/ca.crt
            - --{{ . }}client-cert-auth
            {{- end }}
            # Otherwise etcd wants a member's pod address in the certificate, or in reverse DNS.
            - --peer-skip-client-san-verification
            {{- end }}
            {{- range $etcd.extraArgs }}
            - {{ include "rankmesh.text" . | quote }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- if $renderOnly }}
            - name: MEMBERS
              valueFrom:
                configMapKeyRef: {name: {{ $name }}-members, key: members}
            {{- end }}
            {{- if gt (int $etcd.replicas) 1 }}
            - {name: RANKMESH_ETCD_REJOIN, value: "true"}
            - {name: RANKMESH_ETCD, value: {{ include "rankmesh.etcd.endpoints" . | quote }}}
            {{- if $etcd.tls.enabled }}
            - {name: RANKMESH_ETCD_TLS_CA, value: /etc/rankmesh/etcd-tls/ca.crt}
            - {name: RANKMESH_ETCD_TLS_CERT, value: /etc/rankmesh/etcd-tls/tls.crt}
            - {name: RANKMESH_ETCD_TLS_KEY, value: /etc/rankmesh/etcd-tls/tls.key}
            {{- end }}
            {{- end }}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $etcd.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
            {{- if $etcd.tls.enabled }}
            - {name: tls, mountPath: /etc/rankmesh/etcd-tls, readOnly: true}
            {{- end }}
      volumes:
        {{- with include "rankmesh.etcd.tlsSecret" . }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- if not $etcd.persistence.enabled }}
        - {name: data, emptyDir: {}}
        {{- end }}
  {{- if $etcd.persistence.enabled }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        {{- include "rankmesh.claim" (list $etcd.persistence "ReadWriteOnce") | nindent 8 }}
  {{- end }}
{{- end }}
