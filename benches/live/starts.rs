//! From 0 to 50 containers through queuepace, against the bare Docker API at its best.
//!
//!     ROUNDS=3 cargo bench --bench live -- starts

use std::collections::BTreeMap;

use bollard::models::{ContainerCreateBody, HostConfig};
use chrono::{DateTime, Utc};
use futures_util::{StreamExt, stream};
use itertools::Itertools;

use crate::option;
use crate::support::*;

const COUNT: u32 = 50;
const AT_ONCE: [usize; 5] = [2, 4, 8, 16, 50];
const TARGET: f64 = 1.1;

pub fn against_the_bare_api() {
    let rounds = option("ROUNDS", 3);
    let rig = Rig::new();
    let queue = rig.queue("orders");
    // `None` is queuepace. The ways take turns, so that a slow spell is shared.
    let mut times = BTreeMap::<Option<usize>, Vec<f64>>::new();
    for way in (0..rounds).flat_map(|_| AT_ONCE.map(Some).into_iter().chain([None])) {
        let seconds = match way {
            Some(at_once) => timed(&rig, &queue, || bare(&rig, &queue, at_once)),
            None => {
                // The last round's order would be remembered.
                std::fs::remove_dir_all(rig.folder().join("state")).ok();
                let queuepace = rig.run(&queue, &format!("--sla 60s --max {COUNT}"));
                queuepace.until_idle();
                timed(&rig, &queue, || {
                    rig.ask(&queuepace, &format!("scale orders {COUNT} --for 1h"));
                    queuepace
                })
            }
        };
        times.entry(way).or_default().push(seconds);
    }

    println!(
        "From the order until the last of {COUNT} example workers is started, {rounds} tries:\n"
    );
    println!("| Way | Median | Best | Worst |\n|---|---|---|---|");
    let medians = times.into_iter().map(|(way, mut times)| {
        times.sort_by(f64::total_cmp);
        let name = way.map_or("`queuepace scale`".into(), |count| format!("API, {count} at once"));
        let median = times[rounds / 2];
        println!("| {name} | {median:.2} s | {:.2} s | {:.2} s |", times[0], times[rounds - 1]);
        median
    });
    let medians = medians.collect_vec();
    let ratio = medians[0] / medians[1..].iter().copied().fold(f64::MAX, f64::min);
    println!("\nqueuepace takes {ratio:.2} times the best median; the target is {TARGET}.");
}

/// Seconds by the engine's own record. What `order` returns lives until all workers are up.
fn timed<T>(rig: &Rig, queue: &Queue, order: impl FnOnce() -> T) -> f64 {
    let ordered = Utc::now();
    let starter = order();
    eventually("all are at work", || queue.consumers() == COUNT);
    drop(starter);
    let workers = rig.workers();
    let on_all = |command: &[&str]| {
        docker(&command.iter().copied().chain(workers.iter().map(|it| &*it.0)).collect_vec())
    };
    let starts = on_all(&["inspect", "--format={{.State.StartedAt}}"]);
    let last = starts.lines().map(|at| at.parse::<DateTime<Utc>>().unwrap()).max().unwrap();
    on_all(&["rm", "--force"]);
    eventually("all are gone", || queue.consumers() == 0);
    (last - ordered).as_seconds_f64()
}

fn bare(rig: &Rig, queue: &Queue, at_once: usize) {
    let network_mode = Some(rig.broker.network.clone());
    let body = ContainerCreateBody {
        image: Some(images::worker().into()),
        env: Some(queue.worker_env().into()),
        labels: Some([("queuepace.project".into(), rig.project.clone())].into()),
        host_config: Some(HostConfig { network_mode, ..Default::default() }),
        ..Default::default()
    };
    block_on(async {
        let engine = bollard::Docker::connect_with_defaults().unwrap();
        let engine = engine.negotiate_version().await.unwrap();
        let start = async |_| {
            let id = engine.create_container(None, body.clone()).await.unwrap().id;
            engine.start_container(&id, None).await.unwrap();
        };
        stream::iter(0..COUNT).for_each_concurrent(at_once, start).await;
    });
}
