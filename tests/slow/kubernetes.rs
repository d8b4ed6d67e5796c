//! A real Kubernetes with a kubelet. queuepace has the example's Role, and nothing more.

use std::process::Command;
use std::thread::scope;

use serde_json::{Value, json};

use crate::contract::{self, Kind, POLICY, beside};
use crate::support::*;

type Part = fn(&Namespace, &Rig, &Queue);

#[test]
fn on_kubernetes() {
    let of_host = || {
        ["vm/overcommit_memory", "kernel/panic", "kernel/panic_on_oops"]
            .map(|key| std::fs::read_to_string(format!("/proc/sys/{key}")).unwrap())
    };
    let (before, cluster) = (of_host(), &Kubernetes::start());
    assert_eq!(of_host(), before, "the kubelet has changed the host's kernel settings");
    let parts: [(_, Part); 6] = [
        ("example", the_example_keeps_its_promises),
        ("deployment", |namespace, rig, queue| {
            the_contract_holds("Deployment", namespace, rig, queue)
        }),
        ("statefulset", |namespace, rig, queue| {
            the_contract_holds("StatefulSet", namespace, rig, queue)
        }),
        ("annotations", idle_pods_go_first_and_an_apply_is_survived),
        ("bad input", bad_input_gets_its_remedy_and_other_pools_go_on),
        ("metrics", a_rule_on_cpu_goes_by_the_metrics_api),
    ];
    // Three at a time, as the machine may have two cores.
    scope(|scope| {
        for lane in [&[0][..], &[1, 3, 5], &[2, 4]] {
            let name = Vec::from_iter(lane.iter().map(|part| parts[*part].0)).join(", ");
            beside(scope, &name, move || {
                for part in lane {
                    let rig = Rig::new();
                    parts[*part].1(&cluster.namespace(&rig), &rig, &rig.queue("orders"));
                }
            });
        }
    });
}

/// With the defaults of Kubernetes.
fn workload(kind: &str, name: &str, queue: &Queue) -> Value {
    let env = queue.worker_env().map(|variable| {
        let (name, value) = variable.split_once('=').unwrap();
        json!({ "name": name, "value": value })
    });
    let container = json!({ "name": "worker", "image": images::worker(), "env": env });
    let pod =
        json!({ "metadata": { "labels": { "app": name } }, "spec": { "containers": [container] } });
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": { "name": name },
        "spec": { "selector": { "matchLabels": { "app": name } }, "template": pod },
    })
}

/// Stands in for a component that is not installed: the API server keeps whatever it is given.
fn define(namespace: &Namespace, group: &str, version: &str, kind: &str, plural: &str) {
    let schema = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    let name = format!("{plural}.{group}");
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": name, "annotations": { "api-approved.kubernetes.io": "unapproved" } },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": { "kind": kind, "plural": plural },
            "versions": [{
                "name": version, "served": true, "storage": true,
                "schema": { "openAPIV3Schema": schema },
            }],
        },
    });
    namespace.apply(&definition.to_string());
    namespace.kubectl(&format!("wait --for condition=established crd/{name}"));
}

struct Workload<'a>(&'a Namespace<'a>, String);

impl Kind for Workload<'_> {
    fn workers(&self) -> String {
        format!("kubernetes = {{ {} = 'worker' }}", self.1)
    }

    fn running(&self) -> usize {
        self.0.pods("worker").len()
    }

    fn queuepace(&self, subcommand: &str) -> Command {
        self.0.queuepace(subcommand)
    }

    fn switch(&self, on: bool) -> bool {
        self.0.kubectl(&format!("scale {}/worker --replicas {}", self.1, u8::from(on)));
        true
    }
}

fn the_contract_holds(kind: &str, namespace: &Namespace, rig: &Rig, queue: &Queue) {
    namespace.apply(&workload(kind, "worker", queue).to_string());
    contract::holds_for(&Workload(namespace, kind.to_lowercase()), rig, queue);
}

fn the_example_keeps_its_promises(namespace: &Namespace, _: &Rig, queue: &Queue) {
    namespace.apply_example(queue);
    let (replicas, running) =
        (|| namespace.replicas("deployment/worker"), || namespace.pods("worker").len());
    contract::a_burst_keeps_its_sla_and_a_long_job_survives(queue, replicas, running);

    let events = namespace.kubectl("events --for deployment/worker");
    assert!(events.contains("Scaled from 0 to") && events.contains("ScaledIn"), "{events}");
    let pods = namespace.pods("queuepace");
    let role = |pod: &&String| {
        let check = namespace.kubectl(&format!("exec {pod} -- queuepace check"));
        let log = namespace.kubectl(&format!("logs {pod}"));
        assert!(!check.contains("warning") && !log.contains("Docker"), "{check}\n{log}");
        let status = namespace.kubectl(&format!("exec {pod} -- queuepace status --json"));
        serde_json::from_str::<Value>(&status).unwrap()["role"] == "standby"
    };
    let (standing_by, acting): (Vec<_>, Vec<_>) = pods.iter().partition(role);
    assert_eq!((standing_by.len(), acting.len()), (1, 1));
    namespace.kubectl(&format!("delete pod {}", acting[0]));
    queue.send(1, ms(1));
    queue.all_done_once();
}

fn idle_pods_go_first_and_an_apply_is_survived(namespace: &Namespace, rig: &Rig, queue: &Queue) {
    let mut worker = workload("Deployment", "worker", queue);
    worker["metadata"]["annotations"] =
        json!({ "queuepace.queue": "orders", "queuepace.sla": "5m", "queuepace.min": "3" });
    worker["spec"]["replicas"] = 3.into();
    namespace.apply(&worker.to_string());
    let mut run = namespace.queuepace("run");
    run.args(["--namespace", &rig.project]);
    let queuepace = rig.start(run);
    eventually("three consume", || queue.consumers() == 3);

    // A stop is obeyed even if queuepace has never changed the count.
    eventually("it is marked", || namespace.kubectl("get configmaps").contains("queuepace-scaled"));
    namespace.kubectl("scale deployment/worker --replicas 0");
    eventually("it is stopped", || namespace.pods("worker").is_empty());
    throughout(secs(3), "it stays so", || namespace.replicas("deployment/worker") == 0);
    namespace.kubectl("scale deployment/worker --replicas 1");
    eventually("three consume", || queue.consumers() == 3);

    // Left to itself, Kubernetes would now remove the busy pod first.
    queue.send(1, secs(45));
    let busy = wait_for("the broker shows who has the job", || {
        let channels = rig.broker.api(
            reqwest::Method::GET,
            &format!("vhosts/{}/channels", rig.vhost),
            Value::Null,
        )?;
        let channel = channels.as_array()?.iter().find(|it| it["messages_unacknowledged"] == 1)?;
        let address = channel["connection_details"]["peer_host"].as_str()?;
        Some(
            namespace.kubectl(&format!("get pods -o name --field-selector status.podIP={address}")),
        )
    });
    namespace.kubectl(&format!("annotate {busy} controller.kubernetes.io/pod-deletion-cost=-5"));
    assert_eq!(rig.tell(&queuepace, "scale worker 1 --for 10m").code, Some(0));
    eventually("only the busy pod is left", || {
        namespace.pods("worker") == [busy.replace("pod/", "")]
    });
    assert!(queue.records().is_empty(), "the idle pods stayed until the job was over");
    queue.all_done_once();

    assert_eq!(rig.tell(&queuepace, "resume worker").code, Some(0));
    eventually("three consume", || queue.consumers() == 3);
    let before = namespace.pods("worker");
    worker["spec"]["replicas"] = 0.into();
    namespace.apply(&worker.to_string());
    eventually("the count that the apply has reset is raised again", || {
        let pods = namespace.pods("worker");
        pods.len() == 3 && pods != before
    });
    assert!(!queuepace.log().contains("Docker"));
}

fn bad_input_gets_its_remedy_and_other_pools_go_on(
    namespace: &Namespace,
    rig: &Rig,
    queue: &Queue,
) {
    let other = rig.queue("other");
    define(namespace, "keda.sh", "v1alpha1", "ScaledObject", "scaledobjects");
    let [hpa, keda, mut unplaced, mut crashing] =
        ["hpa", "keda", "unplaced", "crashing"].map(|name| workload("Deployment", name, &other));
    unplaced["spec"]["template"]["spec"]["nodeSelector"] = json!({ "no": "where" });
    crashing["spec"]["template"]["spec"]["containers"][0]["command"] =
        json!(["sh", "-c", "exit 3"]);
    let scaled_object = json!({
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": { "name": "old" },
        "spec": { "scaleTargetRef": { "name": "keda" } },
    });
    let items =
        [hpa, keda, unplaced, crashing, scaled_object, workload("Deployment", "worker", queue)];
    namespace.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string());
    namespace.kubectl("autoscale deployment hpa --max 1");
    let remedies = [
        ("missing", "has no Deployment `missing`"),
        ("hpa", "delete hpa hpa"),
        ("keda", "delete scaledobject old"),
        ("unplaced", "cannot be placed"),
        ("crashing", "keeps exiting"),
    ];
    let bad = String::from_iter(remedies.map(|(name, _)| {
        format!("[pools.{name}]\nqueue = 'other'\nsla = '1m'\nmin = 2\nkubernetes.deployment = '{name}'\n")
    }));
    let on_docker = "[pools.other]\nsla = '1m'\ndocker.image = 'worker'\n";
    let good = format!("[pools.orders]\n{POLICY}\nkubernetes.deployment = 'worker'\n");
    rig.write_settings(&format!("{bad}{on_docker}{good}"));

    let queuepace = rig.start(namespace.queuepace("run"));
    for (name, remedy) in remedies.into_iter().chain([("other", "Docker socket")]) {
        queuepace.until_pool(name, remedy, |pool| pool.warns(remedy) && pool.workers.starting == 0);
    }
    let check = || Outcome::of(&mut namespace.queuepace("check"));
    let said = check().text();
    for remedy in remedies[..4].iter().map(|it| it.1).chain(["killed 30 s after its stop signal"]) {
        assert!(said.contains(remedy), "{remedy} is not in {said}");
    }
    let replicas = |name: &str| namespace.replicas(&format!("deployment/{name}"));
    eventually("the good pool falls to zero", || replicas("worker") == 0);
    assert_eq!(["hpa", "keda"].map(replicas), [1, 1]);
    namespace.kubectl("annotate scaledobject old autoscaling.keda.sh/paused=true");
    eventually("it takes over from KEDA", || replicas("keda") == 2);

    let scale_verbs = |verbs: &str| {
        let patch = format!(r#"[{{"op": "replace", "path": "/rules/1/verbs", "value": {verbs}}}]"#);
        namespace.kubectl(&format!("patch role queuepace --type json --patch '{patch}'"));
    };
    scale_verbs(r#"["get"]"#);
    assert!(check().stderr.contains("may not patch deployments/scale"));
    queue.send(1, ms(1));
    queuepace.until_pool("orders", "it is refused", |pool| {
        pool.warns("cannot patch resource") && pool.warns("grant it")
    });
    scale_verbs(r#"["get", "patch"]"#);
    queue.all_done_once();
    eventually("the good pool falls to zero", || replicas("worker") == 0);
    rig.write_settings(&format!("{bad}{on_docker}"));
    eventually("a removed pool has the count that it had", || replicas("worker") == 1);

    namespace.log_in("no-longer-valid");
    let said = check().text();
    assert!(said.contains("may have expired") && !said.contains("no-longer-valid"), "{said}");
    drop(queuepace);
    namespace.kubectl("delete deployments --all");
}

fn a_rule_on_cpu_goes_by_the_metrics_api(namespace: &Namespace, rig: &Rig, queue: &Queue) {
    let mut worker = workload("Deployment", "worker", queue);
    worker["spec"]["template"]["spec"]["containers"][0]["resources"] =
        json!({ "requests": { "cpu": "1m" }, "limits": { "cpu": "500m", "memory": "100Mi" } });
    namespace.apply(&worker.to_string());
    rig.write_settings(
        "[pools.orders]\nkubernetes.deployment = 'worker'\nwarmup = '1s'\nmax = 3\nstep = [\n\
         { metric = 'cpu', steps = [{ when = '>= 79%', change = '=2' }, { when = '>= 81%', change = '=1' }] },\n\
         { metric = 'memory', steps = [{ when = '>= 89%', change = '=3' }] },\n\
         { metric = 'network_in', steps = [{ when = '>= 1000', change = '+1' }] }]",
    );
    let said = Outcome::of(&mut namespace.queuepace("check")).stderr;
    assert!(
        said.contains("install metrics-server") && said.contains("container_network_receive"),
        "{said}"
    );

    define(namespace, "metrics.k8s.io", "v1beta1", "PodMetrics", "pods");
    let pod = wait_for("the pod runs", || namespace.pods("worker").pop());
    let _queuepace = rig.start(namespace.queuepace("run"));
    for (memory, replicas) in [("10Mi", 2), ("92160Ki", 3)] {
        let metrics = json!({
            "apiVersion": "metrics.k8s.io/v1beta1",
            "kind": "PodMetrics",
            "metadata": { "name": pod },
            "containers": [{ "name": "worker", "usage": { "cpu": "400000000n", "memory": memory } }],
        });
        namespace.apply(&metrics.to_string());
        eventually("the rule has fired", || namespace.replicas("deployment/worker") == replicas);
    }
}
