apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: scaling-results
spec:
  # Pods on several nodes mount it. If the default class cannot do that, set storageClassName.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
