apiVersion: apps/v1
kind: Deployment
metadata:
  name: lighthouse
spec:
  # Jobs train on while it is down, but two at once could split a job.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: stayline-lighthouse}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stayline-lighthouse}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: lighthouse
          image: stayline-lighthouse
          env:
            - name: STAYLINE_TOKEN
              valueFrom:
                secretKeyRef: {name: stayline, key: token}
          ports:
            - {name: grpc, containerPort: 29510}
            - {name: http, containerPort: 29511}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          # No limit on processor time: a throttled lighthouse hears heartbeats late.
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: lighthouse
spec:
  # Running replicas must find a new lighthouse in its first heartbeat timeout, before any probe.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: stayline-lighthouse}
  ports:
    - {name: grpc, port: 29510, targetPort: grpc, appProtocol: grpc}
    - {name: http, port: 29511, targetPort: http}
