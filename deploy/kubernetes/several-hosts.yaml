# One model on two hosts of eight cards. The leader is the router, and has no card. Set the image and the model, and
# make the claim `models` and the secrets `pypto-serving-api`, `pypto-serving-router` and `pypto-serving-worker`.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: pypto-group
spec:
  replicas: 1
  leaderWorkerTemplate:
    # The leader and two hosts.
    size: 3
    # The router holds the open requests, and forms the group again by itself. It must outlive a worker's pod.
    restartPolicy: None
    leaderTemplate:
      metadata:
        labels: {app: pypto-group, role: router}
      spec:
        terminationGracePeriodSeconds: 150
        automountServiceAccountToken: false
        containers:
          - name: router
            image: pypto-serving-cann:0.1.0
            command:
              - bash
              - -c
              - |
                # The pods of the leader NAME.DOMAIN are NAME-1.DOMAIN and so on.
                name=${LWS_LEADER_ADDRESS%%.*} domain=${LWS_LEADER_ADDRESS#*.} workers=
                for ((host = 1; host < LWS_GROUP_SIZE; host++)); do
                  for card in {0..7}; do workers+=,$name-$host.$domain:900$card; done
                done
                if [[ $POD_IP == *:* ]]; then all=::; else all=0.0.0.0; fi
                exec pypto-serving --workers="${workers#,}" --host=$all "$@"
              - router
            args:
              - --model=/models/DeepSeek-V4-Flash-w8a8
              - --dp=16
              - --ep=16
              - --tls-cert=/tls/router.crt
              - --tls-key=/tls/router.key
              - --tls-ca=/tls/ca.crt
              - --port=8000
              - --grpc-port=8001
              - --drain-timeout=120
              - --log-format=json
            env:
              - name: PYPTO_API_KEY
                valueFrom:
                  secretKeyRef: {name: pypto-serving-api, key: key}
              - name: POD_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
            ports:
              - {name: http, containerPort: 8000}
              - {name: grpc, containerPort: 8001}
            resources:
              requests: {cpu: "4", memory: 8Gi}
            readinessProbe:
              grpc: {port: 8001}
              periodSeconds: 2
            # Not gRPC: that fails while the model loads, and while a host is away.
            livenessProbe:
              httpGet: {path: /health/live, port: http}
              timeoutSeconds: 5
            lifecycle:
              preStop:
                exec: {command: [sleep, "10"]}
            securityContext:
              allowPrivilegeEscalation: false
            volumeMounts:
              - {name: models, mountPath: /models, readOnly: true}
              - {name: tls, mountPath: /tls, readOnly: true}
        volumes:
          - name: models
            persistentVolumeClaim: {claimName: models, readOnly: true}
          - name: tls
            secret: {secretName: pypto-serving-router}
    workerTemplate:
      metadata:
        labels: {app: pypto-group, role: worker}
      spec:
        terminationGracePeriodSeconds: 150
        automountServiceAccountToken: false
        containers:
          # One container, because HCCL must see all the host's cards.
          - name: workers
            image: pypto-serving-cann:0.1.0
            command:
              - with-cann.sh
              - bash
              - -c
              - |
                trap 'exit 0' TERM
                for card in {0..7}; do
                  pypto-serving worker --listen="$HCCL_IF_IP:900$card" --device=$card "$@" &
                done
                # If one ends, the container does, and is started again.
                wait -n
              - workers
            args:
              - --backend=npu
              - --tls-cert=/tls/worker.crt
              - --tls-key=/tls/worker.key
              - --tls-ca=/tls/ca.crt
              - --log-format=json
            env:
              - name: HCCL_IF_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
            resources:
              requests: {cpu: "16", memory: 64Gi}
              limits: {huawei.com/Ascend910: 8}
            # Not gRPC: the kubelet has no certificate. The router's `rank-N` services tell of each rank.
            readinessProbe:
              tcpSocket: {port: 9007}
            # When the whole group goes, the router needs its ranks until it has drained.
            lifecycle:
              preStop:
                exec: {command: [bash, -c, "while grep -qs ^pypto-rank /proc/[0-9]*/comm; do sleep 1; done"]}
            securityContext:
              allowPrivilegeEscalation: false
            volumeMounts:
              - {name: models, mountPath: /models, readOnly: true}
              - {name: tls, mountPath: /tls, readOnly: true}
        volumes:
          - name: models
            persistentVolumeClaim: {claimName: models, readOnly: true}
          - name: tls
            secret: {secretName: pypto-serving-worker}
---
# The set makes a headless service of its own name, so this has another.
apiVersion: v1
kind: Service
metadata:
  name: pypto-group-api
spec:
  selector: {app: pypto-group, role: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# HCCL's ports have no authentication, so only the group's own pods may reach a worker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pypto-group-workers
spec:
  podSelector:
    matchLabels: {app: pypto-group, role: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: pypto-group}
