//! The example manifests on a real Kubernetes. Run `scripts/cluster-setup` first.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread::sleep;
use std::time::Instant;

use itertools::Itertools;

use crate::{peak_resident_megabytes, processor_seconds, support::*};

const TRIES: usize = 21;

pub fn wake_up_and_cost() {
    let (cluster, rig) = (Kubernetes::start(), Rig::new());
    let (namespace, queue) = (cluster.namespace(&rig), rig.queue("orders"));
    namespace.apply_example(&queue);
    let pids = cluster.processes("queuepace");
    assert_eq!(pids.len(), 2);
    let cost = |what: &str, load: &dyn Fn()| {
        let used = || pids.iter().map(|pid| processor_seconds(*pid)).collect_vec();
        let (start, before) = (Instant::now(), used());
        load();
        for ((pid, before), after) in pids.iter().zip(before).zip(used()) {
            let share = (after - before) / start.elapsed().as_secs_f64() * 100.0;
            let memory = peak_resident_megabytes(*pid);
            println!(
                "{what}, one of two pods: {share:.2}% of a core, at most {memory:.1} MB resident"
            );
        }
    };
    cost("one pool, 20 jobs of 0.2 s a second for 60 s", &|| {
        queue.send_steadily(20.0, secs(60), ms(200))
    });

    // A pool for each try, as one would take a minute to return to zero.
    let queues = (0..TRIES).map(|index| rig.queue(&format!("try{index}"))).collect_vec();
    let workloads = queues.iter().map(|queue| {
        let yaml = example("kubernetes/worker.yaml", queue).replace("orders", &queue.name);
        (yaml.replace(": worker", &format!(": {}", queue.name)))
            .replace("queuepace-examples", images::worker())
            .replace("\nspec:", "\nspec:\n  replicas: 0")
    });
    namespace.apply(&workloads.collect_vec().join("---\n"));
    cost(&format!("{} pools, idle for 30 s", TRIES + 1), &|| sleep(secs(30)));

    let format = r#"'jsonpath={.metadata.name} {.spec.replicas}{"\n"}'"#;
    let mut watch =
        namespace.command(&format!("get deployments --watch --request-timeout 10m -o {format}"));
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let times = queues.iter().map(|queue| {
        // At any point between two of queuepace's polls.
        sleep(ms(rand::random_range(2000..3000)));
        assert_eq!(namespace.replicas(&format!("deployment/{}", queue.name)), 0);
        let sent = Instant::now();
        queue.send(1, ms(1));
        lines
            .find(|line| {
                line.split_once(' ').is_some_and(|(name, count)| name == queue.name && count != "0")
            })
            .unwrap();
        let risen = sent.elapsed().as_secs_f64();
        let job = queue.all_done_once().remove(0);
        [risen, (job.started - job.sent) as f64 / 1000.0]
    });
    let times = times.collect_vec();
    watch.kill().unwrap();
    watch.wait().unwrap();
    println!("From one message for a pool at zero, {TRIES} tries:");
    for (index, step) in ["replicas risen", "job started"].iter().enumerate() {
        let times = times.iter().map(|it| it[index]).sorted_by(f64::total_cmp).collect_vec();
        println!("{step}: median {:.2} s, worst {:.2} s", times[TRIES / 2], times[TRIES - 1]);
    }
    let most = pids.iter().map(|pid| peak_resident_megabytes(*pid)).fold(0.0, f64::max);
    println!("in the end, at most {most:.1} MB resident");
}
