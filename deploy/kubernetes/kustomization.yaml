# kubectl create secret generic stayline --from-file=token=<(openssl rand -hex 32)
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [lighthouse, training]
images:
  - {name: stayline-lighthouse, newName: registry.example.com/stayline-lighthouse, newTag: 0.1.0}
  - {name: stayline-trainer, newName: registry.example.com/stayline-trainer, newTag: 0.1.0}
