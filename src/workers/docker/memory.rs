//! How much memory a pool's workers use, and how much their host can spare.

use std::{fs, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{sync::Notify, time::Instant};

use super::{
    background::BackgroundTask,
    client::DockerClient,
    plan::{Container, ContainerPhase, MemoryHeadroom},
    usage::memory_in_use,
};

/// Only this many workers are sampled: the oldest, which have grown the most.
const SAMPLED_WORKERS: usize = 3;
const STEADY_SAMPLE_INTERVAL: Duration = Duration::from_secs(15);
/// New workers grow fast, and more may be needed at any moment.
const CHANGING_SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// A twentieth of the host's memory is never given to workers, up to this many bytes. On a large
/// host more would be wasted, and caches such as that of ZFS leave little memory "available".
const RESERVE_DIVISOR: u64 = 20;
const MAX_RESERVE_BYTES: u64 = 256 << 20;
const BYTES_PER_KIB: u64 = 1024;

pub struct MemorySampler {
    client: DockerClient,
    /// The total memory of the engine's host, in bytes.
    host_memory: Option<u64>,
    host_is_this_machine: bool,
    wake: Arc<Notify>,
    /// The most that a sampled worker used for each unit of its weight.
    bytes_per_unit: Option<u64>,
    sampled_at: Option<Instant>,
    task: Option<BackgroundTask<Option<u64>>>,
}

impl MemorySampler {
    pub fn new(client: DockerClient, wake: Arc<Notify>) -> Self {
        Self {
            client,
            host_memory: None,
            host_is_this_machine: false,
            wake,
            bytes_per_unit: None,
            sampled_at: None,
            task: None,
        }
    }

    pub fn set_host_memory(&mut self, total: Option<u64>) {
        if total.is_some() && total != self.host_memory {
            self.host_memory = total;
            // An equal total shows that the engine runs on this machine.
            self.host_is_this_machine = total == meminfo("MemTotal:");
        }
    }

    /// Collects the last sample, and begins the next one if it is due. Samples are taken in the
    /// background, because the engine's statistics can take a second.
    pub fn update(&mut self, containers: &[Container], pool_is_steady: bool, pool_is_idle: bool) {
        if let Some(Some(bytes)) = BackgroundTask::take_finished(&mut self.task) {
            self.bytes_per_unit = Some(bytes);
        }
        // Idle workers do not grow.
        if pool_is_steady && pool_is_idle && self.bytes_per_unit.is_some() {
            return;
        }
        let interval =
            if pool_is_steady { STEADY_SAMPLE_INTERVAL } else { CHANGING_SAMPLE_INTERVAL };
        if self.task.is_some() || self.sampled_at.is_some_and(|at| at.elapsed() < interval) {
            return;
        }
        let workers: Vec<_> = running(containers).take(SAMPLED_WORKERS).cloned().collect();
        if !workers.is_empty() {
            self.sampled_at = Some(Instant::now());
            let sample = most_bytes_per_unit(self.client.clone(), workers);
            self.task = Some(BackgroundTask::spawn(&self.wake, sample));
        }
    }

    /// Returns `None` until a worker has been sampled, or if the host's memory is unknown.
    pub fn headroom(&self, containers: &[Container]) -> Option<MemoryHeadroom> {
        let bytes_per_unit = self.bytes_per_unit?;
        let total = self.host_memory?;
        let measured = if self.host_is_this_machine { meminfo("MemAvailable:") } else { None };
        // For a remote host, Docker reports only the total memory.
        let available = measured.unwrap_or_else(|| {
            let units: u64 = running(containers).map(|it| u64::from(it.weight)).sum();
            total.saturating_sub(units * bytes_per_unit)
        });
        let free_bytes = available.saturating_sub(reserve(total));
        Some(MemoryHeadroom { free_bytes, bytes_per_unit })
    }
}

fn reserve(total_bytes: u64) -> u64 {
    (total_bytes / RESERVE_DIVISOR).min(MAX_RESERVE_BYTES)
}

fn running(containers: &[Container]) -> impl Iterator<Item = &Container> {
    containers.iter().filter(|container| container.phase == ContainerPhase::Running)
}

async fn most_bytes_per_unit(client: DockerClient, workers: Vec<Container>) -> Option<u64> {
    let samples = workers.iter().map(async |worker| {
        let stats = client.stats(&worker.id).await.ok()??;
        memory_in_use(&stats)?.checked_div(worker.weight.into())
    });
    join_all(samples).await.into_iter().flatten().max()
}

/// A value of this machine's `/proc/meminfo`, in bytes.
fn meminfo(key: &str) -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    let kib: u64 = value.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kib * BYTES_PER_KIB)
}
