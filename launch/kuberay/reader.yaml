# Holds the volume for an hour, for `kubectl cp`.
apiVersion: v1
kind: Pod
metadata:
  name: opdiff-reader
spec:
  restartPolicy: Never
  containers:
    - name: reader
      image: busybox:1.37
      command: [sleep, "3600"]
      volumeMounts:
        - {name: results, mountPath: /results, readOnly: true}
  volumes:
    - name: results
      persistentVolumeClaim: {claimName: opdiff-results}
