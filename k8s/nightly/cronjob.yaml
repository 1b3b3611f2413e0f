# Apply the folder, with -k: kustomization.yaml fills in the Job.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: scaling-nightly
  labels:
    app.kubernetes.io/name: scaling-testbed
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600  # a night that was missed is not made up in working hours
  # A finished Job's log holds its whole results.
  successfulJobsHistoryLimit: 7
  failedJobsHistoryLimit: 7
  jobTemplate:
    metadata:
      labels: {}
    spec: {}
