# A Job whose pod is replaced only if `triage` says retry. Put in your image and bucket, then:
#
#   kubectl apply -f examples/kubernetes_job.yaml
#   kubectl describe pods --selector job-name=watched    # a failed pod's message has the verdict
#
# The script must load its own last checkpoint. Each pod is an attempt of one run.
apiVersion: batch/v1
kind: Job
metadata:
  name: watched
spec:
  backoffLimit: 5 # for status 75, which is retry, and for a container that was killed
  podFailurePolicy:
    rules:
      - action: Ignore # a preemption or an eviction costs no retry
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: FailJob # 1 is fix, and 2 an error of triage. After 76, cordon the pod's node
        onExitCodes: {containerName: train, operator: In, values: [1, 2, 76]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: YOUR-IMAGE
          env:
            - {name: RUN, value: "s3://YOUR-BUCKET/runs/watched"}
          terminationMessagePolicy: FallbackToLogsOnError
          command:
            - bash
            - -c
            - |
              smdebug-stream run --resume --out "$RUN" --stop-on hang -- "$@" &
              job=$!
              trap 'kill -TERM $job' TERM # only this shell gets the kubelet's signal
              while kill -0 $job 2>/dev/null; do wait $job; done
              wait $job
              status=$?
              trap '' TERM
              smdebug-stream triage "$RUN"
              action=$?
              # The monitor's trouble must not fail a job that succeeded.
              [[ $status == 0 && $action -le 2 ]] && exit 0
              [[ $action == 0 ]] && exit 1
              exit $action
            - bash
          args: [torchrun, --nproc-per-node, "1", train.py]
