# No GPUs: gloo between two nodes, to try a cluster out or to measure its pod network.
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
      spec:
        template:
          spec:
            tolerations: []
            containers:
              - name: node
                args: [device=cpu]
                env:
                  # The image says `all`, which shows a pod that asked for no GPU all of its node's.
                  - name: NVIDIA_VISIBLE_DEVICES
                    value: void
                resources:
                  limits:
                    nvidia.com/gpu: null
                    cpu: 1
                    memory: 2Gi
