# Waits in a Kueue queue until there is quota for all its pods. Name your LocalQueue in the label.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - patch: |-
      apiVersion: batch/v1
      kind: Job
      metadata:
        name: scaling
        labels:
          kueue.x-k8s.io/queue-name: user-queue
      spec:
        suspend: true
