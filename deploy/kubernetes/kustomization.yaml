# kubectl create secret generic stayline --from-file=token=<(openssl rand -hex 32)
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [lighthouse, training]
# Where you have pushed the images of deploy/Containerfile.
images:
  - {name: stayline-lighthouse, newName: registry.example.com/stayline-lighthouse, newTag: your-tag}
  - {name: stayline-trainer, newName: registry.example.com/stayline-trainer, newTag: your-tag}
