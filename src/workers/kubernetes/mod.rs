//! Runs workers as the pods of a Deployment or a StatefulSet.
//!
//! Each `namespace` has one `reflector` for each kind of object, however many pools it has.
//! `observe` turns the cached objects into a workload's replicas, and `scale` writes the replica
//! count. queuepace may write only the `scale` subresource of a workload, so it stores its
//! `records` in a ConfigMap.
//!
//! Pods and workloads are parsed into structs with only the fields that queuepace reads. The
//! complete types of k8s-openapi would add to the program's size and memory.

mod api;
mod autoscaler;
mod check;
mod cluster;
mod engine;
mod event;
mod namespace;
mod observe;
mod pod;
mod quantity;
mod records;
mod reflector;
mod scale;
mod usage;
mod workload;

pub use engine::KubernetesEngine;
