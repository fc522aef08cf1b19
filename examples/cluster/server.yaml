# torchrig serve as a Deployment. This has never been run on a cluster.
# Put in your image, a volume with the models, and the name of one to preload. Make the token with
#   kubectl create secret generic torchrig --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: torchrig
spec:
  selector:
    app: torchrig
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: torchrig
spec:
  # A Service sends a connection to any pod, but a sequence's state is in one. For more pods with
  # sequences, route by the model's name, as nginx.conf does.
  replicas: 1
  selector:
    matchLabels:
      app: torchrig
  template:
    metadata:
      labels:
        app: torchrig
    spec:
      # After SIGTERM it answers what it has accepted, which can take --timeout, 60 s.
      terminationGracePeriodSeconds: 75
      containers:
        - name: server
          image: your-image
          command: [torchrig, serve, /models, --host, 0.0.0.0, --log-format, json, --preload, your-model]
          env:
            - name: TORCHRIG_TOKEN
              valueFrom:
                secretKeyRef:
                  name: torchrig
                  key: token
          ports:
            - name: http
              containerPort: 8000
          # The probes need no token.
          startupProbe:
            httpGet:
              path: /v2/health/live
              port: http
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet:
              path: /v2/health/live
              port: http
            timeoutSeconds: 5
          # It fails until the preloaded model is warm.
          readinessProbe:
            httpGet:
              path: /v2/health/ready
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          # The default --capacity and the number of threads follow these limits.
          resources:
            limits:
              cpu: 4
              memory: 8Gi
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: models
