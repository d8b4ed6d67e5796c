//! The workers' use of CPU, memory, network and disk, from Docker's statistics.

use std::{
    collections::HashMap,
    mem,
    sync::{Arc, Mutex, Weak},
};

use anyhow::Result;
use bollard::models::{ContainerNetworkStats, ContainerStatsResponse, HostConfig};
use futures_util::future::try_join_all;
use tokio::{sync::Notify, time::Instant};

use super::{
    client::DockerClient, names::ContainerSelector, observe::ContainerObserver,
    plan::ContainerPhase, spec::NANO_CPUS_PER_CORE,
};
use crate::model::ResourceUsage;

/// The kernel's default CFS period, in microseconds.
const DEFAULT_CPU_PERIOD: f64 = 100_000.0;
/// One percent of a core is this many nanoseconds of CPU time each second.
const NANOSECONDS_PER_PERCENT: f64 = 1e7;
/// The names of the reclaimable file cache in cgroup v1 and v2.
const FILE_CACHE_KEYS: [&str; 2] = ["total_inactive_file", "inactive_file"];

/// Remembers each pool's last counters, from which the next sample computes rates.
#[derive(Default)]
pub struct UsageSampler(Mutex<HashMap<PoolKey, PoolCounters>>);

#[derive(PartialEq, Eq, Hash)]
struct PoolKey {
    project: String,
    pool: String,
}

/// Both maps are keyed by container id.
#[derive(Clone)]
struct PoolCounters {
    selector: ContainerSelector,
    /// The entry is kept for as long as the pool's reconciler holds this.
    reconciler: Weak<Notify>,
    counters: HashMap<String, ContainerCounters>,
    consuming_since: HashMap<String, Instant>,
}

impl PoolCounters {
    fn new(selector: ContainerSelector) -> Self {
        Self {
            selector,
            reconciler: Weak::new(),
            counters: HashMap::new(),
            consuming_since: HashMap::new(),
        }
    }
}

/// A container's counters since its start. The network and disk counters are in bytes.
#[derive(Clone, Copy)]
struct ContainerCounters {
    read_at: Instant,
    /// The container's CPU limit, or 1 if it has none.
    cores: f64,
    cpu_nanoseconds: Option<u64>,
    memory_percent: Option<f64>,
    network_in: Option<u64>,
    network_out: Option<u64>,
    disk_read: Option<u64>,
    disk_write: Option<u64>,
}

impl UsageSampler {
    /// Sets which containers are a pool's workers. Until then they are those with its labels.
    /// It also forgets the pools whose reconciler is gone.
    pub fn register(
        &self,
        project: &str,
        pool: &str,
        selector: ContainerSelector,
        reconciler: &Arc<Notify>,
    ) {
        self.0.lock().unwrap().retain(|_, state| state.reconciler.strong_count() > 0);
        let registered =
            PoolCounters { reconciler: Arc::downgrade(reconciler), ..PoolCounters::new(selector) };
        self.with_pool(project, pool, |state| *state = registered);
    }

    /// Sets when each of a pool's workers started consuming, by container id.
    pub fn set_consuming_since(&self, project: &str, pool: &str, since: HashMap<String, Instant>) {
        self.with_pool(project, pool, |state| state.consuming_since = since);
    }

    /// The usage of each of a pool's running workers that has not been stopped.
    pub async fn sample(
        &self,
        client: &DockerClient,
        observer: &ContainerObserver,
        project: &str,
        pool: &str,
    ) -> Result<Vec<ResourceUsage>> {
        let previous = self.with_pool(project, pool, |state| state.clone());
        let mut workers = observer.observe(&previous.selector).await?;
        workers.retain(|it| it.phase == ContainerPhase::Running && it.stopped_by.is_none());
        let readings = workers
            .iter()
            .map(|worker| read_counters(client, &worker.id, previous.counters.get(&worker.id)));
        let readings = try_join_all(readings).await?;
        let by_id = workers.into_iter().zip(readings);
        let counters = by_id.filter_map(|(worker, counters)| Some((worker.id, counters?)));
        Ok(self.record(project, pool, counters.collect()))
    }

    /// Stores new counters, and returns the usage since the previous ones.
    fn record(
        &self,
        project: &str,
        pool: &str,
        counters: HashMap<String, ContainerCounters>,
    ) -> Vec<ResourceUsage> {
        self.with_pool(project, pool, |state| {
            let previous = mem::replace(&mut state.counters, counters);
            let usage = state.counters.iter().map(|(id, counters)| ResourceUsage {
                consuming_for: state.consuming_since.get(id).map(Instant::elapsed),
                ..counters.usage_since(previous.get(id))
            });
            usage.collect()
        })
    }

    fn with_pool<T>(
        &self,
        project: &str,
        pool: &str,
        access: impl FnOnce(&mut PoolCounters) -> T,
    ) -> T {
        let mut pools = self.0.lock().unwrap();
        let state = pools
            .entry(PoolKey { project: project.into(), pool: pool.into() })
            .or_insert_with(|| PoolCounters::new(ContainerSelector::pool(project, pool)));
        access(state)
    }
}

/// Returns `None` if the container no longer exists.
async fn read_counters(
    client: &DockerClient,
    id: &str,
    previous: Option<&ContainerCounters>,
) -> Result<Option<ContainerCounters>> {
    let cores = match previous {
        Some(previous) => Some(previous.cores),
        None => client.inspect(id).await?.and_then(|details| cpu_limit(&details.host_config?)),
    };
    let stats = client.stats(id).await?;
    Ok(stats.map(|stats| ContainerCounters::new(Instant::now(), cores, &stats)))
}

/// The CPU limit in cores. The engine reports a limit that is not set as zero.
fn cpu_limit(host_config: &HostConfig) -> Option<f64> {
    let if_set = |value: Option<i64>| value.filter(|value| *value > 0).map(|value| value as f64);
    if let Some(nano_cpus) = if_set(host_config.nano_cpus) {
        return Some(nano_cpus / NANO_CPUS_PER_CORE);
    }
    let quota = if_set(host_config.cpu_quota)?;
    Some(quota / if_set(host_config.cpu_period).unwrap_or(DEFAULT_CPU_PERIOD))
}

/// The memory in bytes, without the file cache that the kernel can reclaim, as in `docker stats`.
pub fn memory_in_use(stats: &ContainerStatsResponse) -> Option<u64> {
    let memory = stats.memory_stats.as_ref()?;
    let file_cache = FILE_CACHE_KEYS.iter().find_map(|key| memory.stats.as_ref()?.get(*key));
    Some(memory.usage?.saturating_sub(file_cache.copied().unwrap_or(0)))
}

fn memory_percent(stats: &ContainerStatsResponse) -> Option<f64> {
    let limit = stats.memory_stats.as_ref()?.limit.filter(|limit| *limit > 0)?;
    Some(100.0 * memory_in_use(stats)? as f64 / limit as f64)
}

fn network_bytes(
    stats: &ContainerStatsResponse,
    counter: fn(&ContainerNetworkStats) -> Option<u64>,
) -> Option<u64> {
    stats.networks.as_ref()?.values().map(counter).sum()
}

/// The operations are `Read` and `Write` on cgroup v1, and in lower case on v2.
fn disk_bytes(stats: &ContainerStatsResponse, operation: &str) -> Option<u64> {
    match &stats.blkio_stats.as_ref()?.io_service_bytes_recursive {
        // On cgroup v2 there is no list before the first I/O.
        None => Some(0),
        // On cgroup v1 the list is empty if the kernel does not count, which does not mean zero.
        Some(entries) if entries.is_empty() => None,
        Some(entries) => entries
            .iter()
            .filter(|entry| entry.op.as_ref().is_some_and(|op| op.eq_ignore_ascii_case(operation)))
            .map(|entry| entry.value)
            .sum(),
    }
}

impl ContainerCounters {
    fn new(read_at: Instant, cores: Option<f64>, stats: &ContainerStatsResponse) -> Self {
        let cpu_usage = stats.cpu_stats.as_ref().and_then(|cpu| cpu.cpu_usage.as_ref());
        Self {
            read_at,
            cores: cores.unwrap_or(1.0),
            cpu_nanoseconds: cpu_usage.and_then(|usage| usage.total_usage),
            memory_percent: memory_percent(stats),
            network_in: network_bytes(stats, |interface| interface.rx_bytes),
            network_out: network_bytes(stats, |interface| interface.tx_bytes),
            disk_read: disk_bytes(stats, "read"),
            disk_write: disk_bytes(stats, "write"),
        }
    }

    fn usage_since(&self, previous: Option<&Self>) -> ResourceUsage {
        let per_second = |counter: fn(&Self) -> Option<u64>| {
            let previous = previous?;
            // A counter that fell belongs to a container that was restarted, and gives no rate.
            let increase = counter(self)?.checked_sub(counter(previous)?)?;
            Some(increase as f64 / (self.read_at - previous.read_at).as_secs_f64())
        };
        let cpu_time = per_second(|counters| counters.cpu_nanoseconds);
        ResourceUsage {
            consuming_for: None,
            cpu: cpu_time.map(|nanoseconds| nanoseconds / NANOSECONDS_PER_PERCENT / self.cores),
            memory: self.memory_percent,
            network_in: per_second(|counters| counters.network_in),
            network_out: per_second(|counters| counters.network_out),
            disk_read: per_second(|counters| counters.disk_read),
            disk_write: per_second(|counters| counters.disk_write),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    /// Statistics after `n` seconds of even use, with the keys of one version of cgroups.
    fn sample(start: Instant, n: u64, [cache, read, write]: [&str; 3]) -> ContainerCounters {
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
        ContainerCounters::new(at, Some(0.5), &serde_json::from_value(stats).unwrap())
    }

    #[test]
    fn a_service_that_is_registered_during_a_sample_is_the_one_that_is_measured() {
        let sampler = UsageSampler::default();
        let selector = || sampler.with_pool("shop", "orders", |state| state.selector.clone());
        let service = ContainerSelector::service("shop", "worker");
        assert_ne!(selector(), service);
        sampler.register("shop", "orders", service.clone(), &Arc::default());
        sampler.record("shop", "orders", HashMap::new());
        assert_eq!(selector(), service);
    }

    #[test]
    fn a_pool_whose_reconciler_is_gone_is_forgotten() {
        let sampler = UsageSampler::default();
        let register = |pool| {
            let reconciler = Arc::default();
            sampler.register("shop", pool, ContainerSelector::pool("shop", pool), &reconciler);
            reconciler
        };
        drop(register("removed"));
        let _reconcilers = ["a", "b"].map(register);
        assert_eq!(sampler.0.lock().unwrap().len(), 2);
    }

    #[test]
    fn disk_use_that_the_kernel_does_not_count_is_unknown() {
        let written = |entries| {
            let stats = json!({ "blkio_stats": { "io_service_bytes_recursive": entries } });
            ContainerCounters::new(Instant::now(), None, &serde_json::from_value(stats).unwrap())
                .disk_write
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
            assert_eq!(sample(start, 6, keys).usage_since(Some(&sample(start, 2, keys))), expected);
            let first = sample(start, 6, keys).usage_since(None);
            assert_eq!(first, ResourceUsage { memory: Some(20.0), ..ResourceUsage::default() });
        }
    }
}
