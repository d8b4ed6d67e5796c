use std::path::Path;

use crate::config::{Settings, Target, problem::Problem};

fn settings(workers: &str, pod_namespace: Option<&str>) -> Result<Settings, Problem> {
    let text = format!("broker.url = 'amqp://b'\n[pools.p]\nsla = '5s'\n{workers}");
    Settings::from_table(text.parse().unwrap(), Path::new(""), pod_namespace.map(Into::into))
}

#[test]
fn an_invalid_name_is_rejected_at_its_key() {
    for (workers, path) in [
        ("kubernetes.deployment = '../secrets'", "pools.p.kubernetes.deployment"),
        ("kubernetes = { statefulset = 'w', namespace = '' }", "pools.p.kubernetes.namespace"),
        ("kubernetes = { statefulset = 'w', deployment = 'w' }", "pools.p.kubernetes"),
        ("swarm.service = 'a b'", "pools.p.swarm.service"),
    ] {
        assert_eq!(settings(workers, None).unwrap_err().path.join("."), path);
    }
}

#[test]
fn in_a_pod_only_the_engines_of_the_pools_are_used() {
    let on_docker = settings("docker.image = 'w'", Some("shop")).unwrap();
    assert!(on_docker.uses_docker() && on_docker.namespace.is_none());
    let in_cluster = settings("kubernetes.deployment = 'w'", Some("shop")).unwrap();
    let Target::Kubernetes(workload) = &in_cluster.pools[0].target else { panic!() };
    assert!(!in_cluster.uses_docker() && workload.namespace.as_deref() == Some("shop"));
}
