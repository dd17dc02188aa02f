# A trainer that reads from the workers of workers.yaml, and resumes if its pod is replaced.
apiVersion: batch/v1
kind: Job
metadata:
  name: jaxfeed-trainer
spec:
  backoffLimit: 10
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-registry/your-image
          command: [python, scripts/train.py]
          args:
            - --config=configs/text.py
            - --workers=jaxfeed-workers:5050
            - --checkpoint_dir=gs://your-bucket/run
          env:
            - name: JAXFEED_TOKEN
              valueFrom:
                secretKeyRef:
                  name: jaxfeed
                  key: token
