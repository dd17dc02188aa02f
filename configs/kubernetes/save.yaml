# Tokenises a corpus in 64 parts, 16 at a time. A pod that is replaced goes on from its finished
# shards. This manifest matches Kubernetes' schemas, but has not run on a cluster.
#
#   kubectl apply -f save.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: jaxfeed-save
spec:
  completionMode: Indexed
  completions: 64  # keep --parts equal to this
  parallelism: 16
  backoffLimitPerIndex: 5
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: save
          image: your-registry/your-image  # with jaxfeed[s3,text], your config and access to the data
          command: [jaxfeed, save]
          args:
            - --config=configs/shards.py
            - --config.data=s3://your-bucket/web
            - --config.tokenizer=tokenizer.json
            - --output=s3://your-bucket/web-tokens
            - --part=$(PART)
            - --parts=64
            - --threads=4
          env:
            - name: PART
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            requests:
              cpu: "4"
              memory: 4Gi
