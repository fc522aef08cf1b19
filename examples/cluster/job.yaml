# Four ranks with a GPU each, as an Indexed Job. Put in your image, and a volume that all pods share.
# Kubeflow's PyTorchJob sets the same four variables by itself.
apiVersion: v1
kind: Service
metadata:
  name: digits
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: digits
---
apiVersion: batch/v1
kind: Job
metadata:
  name: digits
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # When one rank fails, all do. They start again, and resume from the last checkpoint.
  backoffLimit: 12
  template:
    spec:
      subdomain: digits
      restartPolicy: Never
      # The time to save after SIGTERM.
      terminationGracePeriodSeconds: 120
      containers:
        - name: rank
          image: your-image
          # A pod that ends with status 0 counts as done, and is never started again.
          command: [digits, --out, /runs/digits, --sigterm-status, "143"]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "4"
            - name: MASTER_ADDR
              value: digits-0.digits
            - name: MASTER_PORT
              value: "29500"
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - name: runs
              mountPath: /runs
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: runs
