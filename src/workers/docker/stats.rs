//! What workers use of their host, from Docker's statistics.

use std::{collections::HashMap, pin::pin, sync::Mutex, time::Duration};

use anyhow::Result;
use bollard::{
    models::{ContainerNetworkStats, ContainerStatsResponse as Stats, HostConfig},
    query_parameters::StatsOptions,
};
use futures_util::{TryStreamExt, future::try_join_all};
use tokio::time::Instant;

use super::{
    Docker,
    api::{Api, find},
    names::Selector,
    plan::Phase,
};
use crate::model::ResourceUsage;

/// Rules go by a sample for up to this long, so it includes the workers that are warm by then.
const IN_USE: Duration = Duration::from_secs(3);

/// For each project and pool, which containers are its own and their last samples.
#[derive(Default)]
pub struct Meters(Mutex<HashMap<(String, String), Meter>>);

#[derive(Clone)]
struct Meter {
    selector: Selector,
    samples: HashMap<String, Sample>,
    warm_at: HashMap<String, Instant>,
}

impl Meter {
    fn of(selector: Selector) -> Self {
        Self { selector, samples: HashMap::new(), warm_at: HashMap::new() }
    }
}

/// A container's counters since its start.
#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    /// Its CPU limit, or 1.
    cores: f64,
    cpu_nanoseconds: Option<u64>,
    memory_percent: Option<f64>,
    network_in: Option<u64>,
    network_out: Option<u64>,
    disk_read: Option<u64>,
    disk_write: Option<u64>,
}

impl Meters {
    pub fn register(&self, project: &str, pool: &str, selector: Selector) {
        self.with(project, pool, |meter| *meter = Meter::of(selector));
    }

    /// What a worker uses while it starts says nothing of the load, and would call for more.
    pub fn count_from(&self, project: &str, pool: &str, warm_at: HashMap<String, Instant>) {
        self.with(project, pool, |meter| meter.warm_at = warm_at);
    }

    /// Until a pool is registered, its workers are those with its labels.
    fn with<T>(&self, project: &str, pool: &str, work: impl FnOnce(&mut Meter) -> T) -> T {
        let labelled = || Meter::of(Selector::Pool { project: project.into(), pool: pool.into() });
        work(self.0.lock().unwrap().entry((project.into(), pool.into())).or_insert_with(labelled))
    }

    /// Takes in new samples, and gives the usage since the last.
    fn read(
        &self,
        project: &str,
        pool: &str,
        samples: HashMap<String, Sample>,
    ) -> Vec<ResourceUsage> {
        self.with(project, pool, |meter| {
            let before = std::mem::replace(&mut meter.samples, samples);
            let warm = |(id, sample): &(&String, &Sample)| {
                meter.warm_at.get(*id).is_some_and(|warm_at| sample.at + IN_USE >= *warm_at)
            };
            // Workers that were adopted all seem to be warming.
            let any_warm = meter.samples.iter().any(|worker| warm(&worker));
            (meter.samples.iter().filter(|worker| !any_warm || warm(worker)))
                .map(|(id, sample)| sample.since(before.get(id)))
                .collect()
        })
    }
}

impl Docker {
    /// One for each warm worker; a service's own containers count once [`Docker::pool`] has
    /// been called for it. Rates cover the time since the last call. It can take a second.
    pub async fn usage(&self, project: &str, pool: &str) -> Result<Vec<ResourceUsage>> {
        let Meter { selector, samples: before, .. } =
            self.meters.with(project, pool, |it| it.clone());
        let mut workers = self.survey(&selector).await?;
        workers.retain(|worker| worker.phase == Phase::Running && worker.stopper.is_none());
        let samples = workers.iter().map(|worker| self.sample(&worker.id, before.get(&worker.id)));
        let samples = try_join_all(samples).await?.into_iter().flatten().collect();
        Ok(self.meters.read(project, pool, samples))
    }

    async fn sample(&self, id: &str, before: Option<&Sample>) -> Result<Option<(String, Sample)>> {
        let cores = match before {
            Some(before) => Some(before.cores),
            None => self.api.inspect(id).await?.and_then(|it| cpu_limit(&it.host_config?)),
        };
        let stats = self.api.stats(id).await?;
        Ok(stats.map(|stats| (id.into(), Sample::new(Instant::now(), cores, &stats))))
    }
}

impl Api {
    pub async fn stats(&self, id: &str) -> Result<Option<Stats>> {
        let options = StatsOptions { stream: false, one_shot: true };
        Ok(find(pin!(self.client().stats(id, Some(options))).try_next()).await?.flatten())
    }
}

fn cpu_limit(host: &HostConfig) -> Option<f64> {
    let set = |value: Option<i64>| value.filter(|value| *value > 0).map(|value| value as f64);
    let by_quota = set(host.cpu_quota).map(|quota| quota / set(host.cpu_period).unwrap_or(1e5));
    set(host.nano_cpus).map(|nanos| nanos / 1e9).or(by_quota)
}

/// In bytes, without the file cache that the kernel can take back, as `docker stats` counts.
pub fn memory_in_use(stats: &Stats) -> Option<u64> {
    let memory = stats.memory_stats.as_ref()?;
    let cache = (["total_inactive_file", "inactive_file"].iter())
        .find_map(|key| memory.stats.as_ref()?.get(*key));
    Some(memory.usage?.saturating_sub(*cache.unwrap_or(&0)))
}

impl Sample {
    fn new(at: Instant, cores: Option<f64>, stats: &Stats) -> Self {
        let network = |bytes: fn(&ContainerNetworkStats) -> Option<u64>| {
            stats.networks.as_ref()?.values().map(bytes).sum()
        };
        // The names are `Read` and `Write` on cgroup v1, and in lower case on v2.
        let disk = |name| {
            let entries = stats.blkio_stats.as_ref()?.io_service_bytes_recursive.as_ref();
            // On v2 there is no list before the first I/O. On v1 it is empty if the kernel does
            // not count, which must not pass for zero.
            if entries.is_some_and(Vec::is_empty) {
                return None;
            }
            (entries.into_iter().flatten())
                .filter(|entry| entry.op.as_ref().is_some_and(|op| op.eq_ignore_ascii_case(name)))
                .map(|entry| entry.value)
                .sum()
        };
        let limit = stats.memory_stats.as_ref().and_then(|memory| memory.limit);
        Self {
            at,
            cores: cores.unwrap_or(1.0),
            cpu_nanoseconds: (stats.cpu_stats.as_ref())
                .and_then(|cpu| cpu.cpu_usage.as_ref()?.total_usage),
            memory_percent: (memory_in_use(stats).zip(limit.filter(|limit| *limit > 0)))
                .map(|(used, limit)| 100.0 * used as f64 / limit as f64),
            network_in: network(|interface| interface.rx_bytes),
            network_out: network(|interface| interface.tx_bytes),
            disk_read: disk("read"),
            disk_write: disk("write"),
        }
    }

    fn since(&self, before: Option<&Self>) -> ResourceUsage {
        // A counter that fell belongs to a container that was restarted.
        let rate = |counter: fn(&Self) -> Option<u64>| {
            let seconds = (self.at - before?.at).as_secs_f64();
            Some(counter(self)?.checked_sub(counter(before?)?)? as f64 / seconds)
        };
        ResourceUsage {
            consuming_for: None,
            cpu: rate(|sample| sample.cpu_nanoseconds).map(|busy| busy / 1e7 / self.cores),
            memory: self.memory_percent,
            network_in: rate(|sample| sample.network_in),
            network_out: rate(|sample| sample.network_out),
            disk_read: rate(|sample| sample.disk_read),
            disk_write: rate(|sample| sample.disk_write),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Statistics after `n` seconds of even use, with the keys of one version of cgroups.
    fn sample(start: Instant, n: u64, [cache, read, write]: [&str; 3]) -> Sample {
        let stats = json!({
            "cpu_stats": { "cpu_usage": { "total_usage": n * 250_000_000 } },
            "memory_stats": { "usage": 300, "limit": 1000, "stats": { cache: 100 } },
            "networks": {
                "eth0": { "rx_bytes": n * 10, "tx_bytes": n },
                "eth1": { "rx_bytes": n * 20, "tx_bytes": n },
            },
            "blkio_stats": { "io_service_bytes_recursive": [
                { "op": read, "value": n * 5 },
                { "op": write, "value": n * 7 },
                { "op": "Total", "value": n * 12 },
            ] },
        });
        let at = start + Duration::from_secs(n);
        Sample::new(at, Some(0.5), &serde_json::from_value(stats).unwrap())
    }

    #[test]
    fn a_service_that_is_registered_during_a_sample_is_the_one_that_is_measured() {
        let meters = Meters::default();
        let selector = || meters.with("shop", "orders", |meter| meter.selector.clone());
        let service = Selector::Service { project: "shop".into(), service: "worker".into() };
        assert_ne!(selector(), service);
        meters.register("shop", "orders", service.clone());
        meters.read("shop", "orders", HashMap::new());
        assert_eq!(selector(), service);
    }

    #[test]
    fn disk_use_that_the_kernel_does_not_count_is_unknown() {
        let written = |entries| {
            let stats = json!({ "blkio_stats": { "io_service_bytes_recursive": entries } });
            Sample::new(Instant::now(), None, &serde_json::from_value(stats).unwrap()).disk_write
        };
        assert_eq!((written(json!([])), written(json!(null))), (None, Some(0)));
    }

    #[test]
    fn both_versions_of_cgroups_give_the_same_usage() {
        let start = Instant::now();
        for keys in [["total_inactive_file", "Read", "Write"], ["inactive_file", "read", "write"]] {
            let expected = ResourceUsage {
                consuming_for: None,
                cpu: Some(50.0),
                memory: Some(20.0),
                network_in: Some(30.0),
                network_out: Some(2.0),
                disk_read: Some(5.0),
                disk_write: Some(7.0),
            };
            assert_eq!(sample(start, 6, keys).since(Some(&sample(start, 2, keys))), expected);
            let first = sample(start, 6, keys).since(None);
            assert_eq!(first, ResourceUsage { memory: Some(20.0), ..ResourceUsage::default() });
        }
    }
}
