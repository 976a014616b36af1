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
    # A link must stay one connection, so a service mesh must not parse it.
    - {name: grpc, port: 7400, appProtocol: tcp}
    - {name: health, port: 7401, appProtocol: grpc}
    - {name: metrics, port: 7402, appProtocol: http}
