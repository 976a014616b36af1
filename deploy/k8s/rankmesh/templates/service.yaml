apiVersion: v1
kind: Service
metadata:
  {{- include "rankmesh.metadata" (list . "rank" "") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "rankmesh.selector" (list . "rank") | nindent 4 }}
  ports:
    - {name: grpc, port: 7400, appProtocol: grpc}
    - {name: health, port: 7401, appProtocol: grpc}
    - {name: metrics, port: 7402, appProtocol: http}
