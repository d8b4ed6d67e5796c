# queuepace, for the annotated workloads of the namespace that this is applied to.

apiVersion: v1
kind: ServiceAccount
metadata:
  name: queuepace
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: queuepace
rules:
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments/scale, statefulsets/scale]
    verbs: [get, patch]
  # patch sets pod-deletion-cost, so that idle pods go first.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # The count that each workload had, and whether a zero is queuepace's or yours.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [queuepace-scaled]
    verbs: [list, watch, create, patch]
  # To leave alone what another autoscaler scales.
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list, watch]
  - apiGroups: [keda.sh]
    resources: [scaledobjects]
    verbs: [list, watch]
  # Only for rules on cpu or memory.
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: queuepace
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: queuepace }
subjects:
  - { kind: ServiceAccount, name: queuepace }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: queuepace
spec:
  # One acts, and the other stands by.
  replicas: 2
  selector:
    matchLabels: { app: queuepace }
  template:
    metadata:
      labels: { app: queuepace }
    spec:
      serviceAccountName: queuepace
      # A Service named queuepace would otherwise add variables that begin with QUEUEPACE_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: queuepace }
      containers:
        - name: queuepace
          image: queuepace
          env:
            - name: QUEUEPACE_BROKER
              valueFrom:
                secretKeyRef: { name: broker, key: url }
            - { name: QUEUEPACE_LISTEN, value: "0.0.0.0:7467" }
          ports:
            - { name: http, containerPort: 7467 }
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 100m, memory: 48Mi }
            limits: { memory: 256Mi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/queuepace }
      volumes:
        # The history and the token, for as long as the pod lives.
        - { name: state, emptyDir: {} }
