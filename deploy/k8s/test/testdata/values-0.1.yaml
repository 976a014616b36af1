# The values of chart 0.1, which `helm upgrade --reuse-values` puts in the place of today's.
replicas: 4
minReplicas: null
image:
  repository: rankmesh
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
program:
  image:
    repository: ""
    tag: ""
    digest: ""
    pullPolicy: IfNotPresent
  command: []
  args: []
  workingDir: ""
sidecar:
  enabled: false
  resources:
    requests: {cpu: 100m, memory: 64Mi}
workload: StatefulSet
statefulSet:
  updateStrategy:
    type: RollingUpdate
  minReadySeconds: 5
job:
  backoffLimit: 20
  activeDeadlineSeconds: null
  ttlSecondsAfterFinished: null
jobName: ""
deploymentToken: ""
rank:
  failureTimeout: ""
  algorithms: ""
  rules: ""
  chunkSize: ""
  debug: false
checkpoint:
  enabled: false
  shared: false
  existingClaim: ""
  size: 1Gi
  storageClass: ""
  accessModes: []
  mountPath: /checkpoints
tls:
  enabled: true
  existingSecret: ""
  serverName: ""
etcd:
  prefix: ""
  external:
    endpoints: []
    tls:
      existingSecret: ""
      clientCertificate: true
      serverName: ""
    user: ""
    password:
      existingSecret: ""
      key: password
  replicas: 1
  tls:
    enabled: true
    existingSecret: ""
  persistence:
    enabled: true
    size: 2Gi
    storageClass: ""
  compactionRetention: 10m
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
resources:
  requests: {cpu: 100m, memory: 128Mi}
env: []
envFrom: []
volumeMounts: []
volumes: []
initContainers: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
schedulerName: ""
serviceAccountName: ""
automountServiceAccountToken: false
terminationGracePeriodSeconds: 30
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
probes:
  startup: {enabled: true, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 1800}
  readiness: {enabled: true, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 3}
  liveness: {enabled: true, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 12}
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
networkPolicy:
  enabled: true
  rankFrom: []
  etcdFrom: []
  metricsFrom: []
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}
nameOverride: ""
fullnameOverride: ""
