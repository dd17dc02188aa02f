# Workers behind a headless service. Trainers pass --workers=jaxfeed-workers:5050, and follow that
# name as pods come and go. These manifests match Kubernetes' schemas, but have not run on a cluster.
#
#   kubectl create secret generic jaxfeed --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -f workers.yaml
apiVersion: v1
kind: Service
metadata:
  name: jaxfeed-workers
spec:
  clusterIP: None
  selector:
    app: jaxfeed-worker
  ports:
    - name: grpc
      port: 5050
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaxfeed-worker
spec:
  replicas: 4
  selector:
    matchLabels:
      app: jaxfeed-worker
  template:
    metadata:
      labels:
        app: jaxfeed-worker
    spec:
      terminationGracePeriodSeconds: 30
      containers:
        - name: worker
          image: your-registry/your-image  # with jaxfeed[metrics], your config and access to the data
          command: [jaxfeed, worker]
          args:
            - --config=configs/text.py
            - --address=0.0.0.0:5050
            - --metrics_address=0.0.0.0:9090
            - --threads=4
          env:
            - name: JAXFEED_TOKEN
              valueFrom:
                secretKeyRef:
                  name: jaxfeed
                  key: token
          ports:
            - name: grpc
              containerPort: 5050
            - name: metrics
              containerPort: 9090
          resources:
            requests:
              cpu: "4"
              memory: 4Gi
          # Kubernetes' gRPC probes do not speak TLS. With --tls_certificate, use tcpSocket.
          readinessProbe:
            grpc:
              port: 5050
            periodSeconds: 5
          # Restarts a worker that is stuck, once it has had ten minutes to build its plan.
          livenessProbe:
            grpc:
              port: 5050
            initialDelaySeconds: 600
