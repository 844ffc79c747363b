# Two servers, each on eight cards of one host. Set the image and the model, and make the claim `models`
# and the secret `pypto-serving-api`, whose `key` is the API key.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pypto-serving
spec:
  replicas: 2
  # There may be no spare cards to surge onto, and loading takes a while.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: pypto-serving}
  template:
    metadata:
      labels: {app: pypto-serving}
    spec:
      # Longer than the preStop pause and --drain-timeout together.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      containers:
        - name: server
          image: pypto-serving-cann:0.1.0
          command:
            - with-cann.sh
            - bash
            - -c
            - |
              if [[ $POD_IP == *:* ]]; then all=::; else all=0.0.0.0; fi
              exec pypto-serving --host=$all "$@"
            - server
          args:
            - --model=/models/Qwen3-14B
            - --backend=npu
            - --tp=8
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
            requests: {cpu: "16", memory: 64Gi}
            limits: {huawei.com/Ascend910: 8}
          readinessProbe:
            grpc: {port: 8001}
            periodSeconds: 2
          # Not gRPC: that fails while the model loads, and while the router restarts its ranks.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
          # New requests keep coming until every node has heard that the pod is going.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: pypto-serving
spec:
  selector: {app: pypto-serving}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pypto-serving
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: pypto-serving}
