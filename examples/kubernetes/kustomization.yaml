# kubectl create secret generic broker --from-literal url=amqp://USER:PASSWORD@HOST
# kubectl apply --kustomize examples/kubernetes
# See docs/kubernetes.md.

resources: [queuepace.yaml, worker.yaml]

# Where you have pushed the two images of the Dockerfile.
images:
  - { name: queuepace, newName: registry.example.com/queuepace, newTag: "0.1" }
  - { name: queuepace-examples, newName: registry.example.com/queuepace-examples, newTag: "0.1" }
