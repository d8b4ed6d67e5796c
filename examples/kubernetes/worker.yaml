apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  annotations:
    queuepace.queue: orders
    queuepace.sla: p95 < 1m
    queuepace.min: "0"
    queuepace.max: "10"
    queuepace.drain_timeout: 30m
spec:
  # There is no `replicas`, as each `kubectl apply` would go back to it.
  selector:
    matchLabels: { app: worker }
  template:
    metadata:
      labels: { app: worker }
    spec:
      # Kubernetes kills a pod this long after its stop signal. Keep it above your longest job, and
      # the same as drain_timeout above: then scale-in never has to wait.
      terminationGracePeriodSeconds: 1800
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: queuepace-examples
          env:
            - name: AMQP_URL
              valueFrom:
                secretKeyRef: { name: broker, key: url }
            - { name: QUEUE, value: orders }
            - { name: RECORD_QUEUE, value: records }
          resources:
            requests: { cpu: 50m, memory: 16Mi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
