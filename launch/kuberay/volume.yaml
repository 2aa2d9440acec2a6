# A file of its own, so that deleting the job leaves the results.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: opdiff-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
