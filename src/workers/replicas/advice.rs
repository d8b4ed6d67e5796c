//! What `check` says of a pool on a cluster.

use super::View;
use crate::{
    config::{PoolSettings, Target},
    model::{Resource, Span},
};

/// No job is known yet, but the SLA and `drain_timeout` say how long one may take.
pub fn grace_note(view: &View, pool: &PoolSettings) -> Option<String> {
    let (grace, key) = (view.grace.as_secs_f64(), view.grace_key);
    let limits = pool.policy.profiles().filter_map(|profile| Some(profile.sla?.limit()));
    let drain_timeout = Span(pool.drain_timeout.as_secs_f64());
    let bound = match limits.reduce(f64::max).filter(|limit| grace < *limit) {
        Some(limit) => format!("the SLA allows a job {}", Span(limit)),
        None => format!("drain_timeout allows a job {drain_timeout}"),
    };
    (view.grace < pool.drain_timeout).then(|| {
        format!(
            "a worker is killed {} after its stop signal, and {bound}, so scale-in may wait for \
             idle workers and a redeploy may cut a job short: set {key} and drain_timeout \
             ({drain_timeout}) to one time above the longest job",
            Span(grace),
        )
    })
}

/// Why the engine cannot tell what workers use of `resource`, with the query to use in its place.
pub fn unmeasured(target: &Target, resource: Resource) -> Option<String> {
    let (engine, workers, by) = match (target, resource) {
        (Target::Swarm { service }, _) => (
            "Swarm",
            format!("container_label_com_docker_swarm_service_name=\"{service}\""),
            "name",
        ),
        (Target::Kubernetes(_), Resource::Cpu | Resource::Memory) => return None,
        (Target::Kubernetes(workload), _) => {
            let namespace = workload.namespace.iter().map(|it| format!("namespace=\"{it}\","));
            let pods = format!("{}pod=~\"{}-.*\"", String::from_iter(namespace), workload.name);
            ("Kubernetes", pods, "pod")
        }
        _ => return None,
    };
    let rate =
        |counter| format!("sum by ({by}) (rate(container_{counter}_total{{{workers}}}[1m]))");
    let each = match resource {
        Resource::Cpu => format!("100 * {}", rate("cpu_usage_seconds")),
        Resource::Memory => format!(
            "100 * container_memory_working_set_bytes{{{workers}}} \
             / container_spec_memory_limit_bytes{{{workers}}}"
        ),
        Resource::NetworkIn => rate("network_receive_bytes"),
        Resource::NetworkOut => rate("network_transmit_bytes"),
        Resource::DiskRead => rate("fs_reads_bytes"),
        Resource::DiskWrite => rate("fs_writes_bytes"),
    };
    Some(format!(
        "{engine} does not measure it: define a metric of your own from a Prometheus that scrapes \
         cAdvisor, with the query avg({each})"
    ))
}
