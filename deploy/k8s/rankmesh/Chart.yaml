apiVersion: v2
name: rankmesh
description: A world of ranks for MPI's collectives, with etcd and mutual TLS
type: application
version: 0.2.0
appVersion: dev
# Native sidecars and a Job's podReplacementPolicy are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [mpi, allreduce, collectives, training]
