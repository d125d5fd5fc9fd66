# Two lighthouses. A job uses one, and the other stands by.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lighthouse
spec:
  replicas: 2
  serviceName: lighthouse
  podManagementPolicy: Parallel
  # In an update, the replicas find the first one again before the second goes.
  minReadySeconds: 10
  selector:
    matchLabels: {app.kubernetes.io/name: stayline-lighthouse}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stayline-lighthouse}
    spec:
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels: {app.kubernetes.io/name: stayline-lighthouse}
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
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lighthouse
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: stayline-lighthouse}
---
# Both pods, for Prometheus to discover. Replicas must name each one instead.
apiVersion: v1
kind: Service
metadata:
  name: lighthouse
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: stayline-lighthouse}
  ports:
    - {name: http, port: 29511, targetPort: http}
---
# A Service for each, as its address outlasts the pod: a pod's own name would stay stale in DNS.
apiVersion: v1
kind: Service
metadata:
  name: lighthouse-0
spec:
  # Running replicas must find a new lighthouse in its first heartbeat timeout, before any probe.
  publishNotReadyAddresses: true
  selector: {statefulset.kubernetes.io/pod-name: lighthouse-0}
  ports:
    - {name: grpc, port: 29510, targetPort: grpc, appProtocol: tcp}  # A mesh must pass its TLS through.
---
apiVersion: v1
kind: Service
metadata:
  name: lighthouse-1
spec:
  publishNotReadyAddresses: true
  selector: {statefulset.kubernetes.io/pod-name: lighthouse-1}
  ports:
    - {name: grpc, port: 29510, targetPort: grpc, appProtocol: tcp}  # A mesh must pass its TLS through.
