# The real programs that the deployment files are tested with.
channels:
  - conda-forge
dependencies:
  - docker-compose=5.5.1
  - etcd=3.4.16
  - kubernetes-client=1.34.3
  - kubernetes-helm=4.2.0
  - kubernetes-server=1.34.3
