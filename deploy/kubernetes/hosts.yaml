# One model over two hosts. They need the Secret `ltserve` and the claim `ltserve-models`: see docs/guides/deployment.md.
# Host 0 has a StatefulSet of its own, since only it has a port to probe. replicas.yaml explains what the files share.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ltserve-front
spec:
  replicas: 1
  serviceName: ltserve-ranks
  updateStrategy: {type: OnDelete} # hosts of different releases refuse each other, so all are replaced at once
  selector:
    matchLabels: {app.kubernetes.io/name: ltserve-hosts, app.kubernetes.io/component: front}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ltserve-hosts, app.kubernetes.io/component: front}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: ltserve-hosts}
      containers:
        - name: ltserve
          image: ltserve:latest
          args:
            - /models/model-pp2.pt2
            - --port=8000
            - --grpc-port=50051
            - --worker-port=29600
            - --data-dir=/data
            - --memory=3GiB # for each host
            - --max-disk=8GiB
            - --drain-timeout=25
          env:
            - {name: WORLD_SIZE, value: "2"}
            - {name: RANK, value: "0"}
            - name: MASTER_ADDR # it listens here, and need not wait for its name to be in DNS
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: LT_WORKER_SECRET
              valueFrom:
                secretKeyRef: {name: ltserve, key: worker-secret}
            - name: LT_API_KEY
              valueFrom:
                secretKeyRef: {name: ltserve, key: api-key}
            - name: LT_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: ltserve, key: admin-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          startupProbe: # outlasts --rendezvous-timeout, so that the log can name a missing host
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 450
          readinessProbe: # it speaks for every host
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: ltserve-models, readOnly: true}
        - name: data
          persistentVolumeClaim: {claimName: ltserve-hosts-data}
        - name: tmp
          emptyDir: {}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ltserve-follower
spec:
  replicas: 1 # WORLD_SIZE less one
  ordinals: {start: 1} # so that a pod's index is its RANK
  serviceName: ltserve-ranks
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/name: ltserve-hosts, app.kubernetes.io/component: follower}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ltserve-hosts, app.kubernetes.io/component: follower}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: ltserve-hosts}
      containers:
        # No probes: a follower has no fixed port. Host 0 watches its pulse, and it exits if it cannot rejoin.
        - name: ltserve
          image: ltserve:latest
          args:
            - /models/model-pp2.pt2
            - --worker-port=29600
            - --drain-timeout=25
          env:
            - {name: WORLD_SIZE, value: "2"}
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: MASTER_ADDR, value: ltserve-front-0.ltserve-ranks}
            - name: LT_WORKER_SECRET
              valueFrom:
                secretKeyRef: {name: ltserve, key: worker-secret}
          lifecycle:
            preStop: # as long as host 0's, whose drain needs these ranks to its end
              sleep: {seconds: 5}
          resources: # host 0 plans the memory of all by its own
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: ltserve-models, readOnly: true}
        - name: data
          persistentVolumeClaim: {claimName: ltserve-hosts-data}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ltserve-hosts-data # every rank finds adapters and jobs at the same path
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: ltserve-hosts
spec:
  selector: {app.kubernetes.io/name: ltserve-hosts, app.kubernetes.io/component: front}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: ltserve-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true # host 0 is not ready until the others have found it
  selector: {app.kubernetes.io/name: ltserve-hosts}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ltserve-hosts
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: ltserve-hosts}
  policyTypes: [Ingress]
  ingress:
    - from: # on any port: each generation of ranks picks its own, and they are not authenticated
        - podSelector:
            matchLabels: {app.kubernetes.io/name: ltserve-hosts}
    - ports: # by name, which opens them on host 0 alone
        - port: http
        - port: grpc
