//! How much memory a pool's workers use, and how much their host can spare.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{sync::Notify, time::Instant};

use super::{
    Docker,
    launch::Job,
    plan::{Container, Phase, Room},
    stats::memory_in_use,
};

/// The oldest workers have grown the most, and stand for the rest.
const SAMPLED: usize = 3;
/// The host keeps this part of its memory: a twentieth.
const RESERVE_DIVISOR: u64 = 20;

#[derive(Default)]
pub struct Gauge {
    /// Bytes for each unit of capacity.
    each: Option<u64>,
    sampled_at: Option<Instant>,
    job: Option<Job<Option<u64>>>,
}

impl Gauge {
    /// Takes a sample in the background, as statistics can take a second.
    pub fn sample(
        &mut self,
        docker: &Docker,
        wake: &Arc<Notify>,
        containers: &[Container],
        at_rest: bool,
        idle: bool,
    ) {
        self.each = Job::reap(&mut self.job).flatten().or(self.each);
        // Workers with nothing to do do not grow.
        if at_rest && idle && self.each.is_some() {
            return;
        }
        let running = containers.iter().filter(|container| container.phase == Phase::Running);
        let samples: Vec<_> =
            (running.take(SAMPLED).cloned())
                .map(|Container { id, weight, .. }| {
                    let api = docker.api.clone();
                    async move {
                        memory_in_use(&api.stats(&id).await.ok()??)?.checked_div(weight.into())
                    }
                })
                .collect();
        // New workers grow fast, and more may be asked for at any moment.
        let every = Duration::from_millis(if at_rest { 15_000 } else { 500 });
        let due = self.job.is_none() && self.sampled_at.is_none_or(|at| at.elapsed() >= every);
        if due && !samples.is_empty() {
            self.sampled_at = Some(Instant::now());
            let largest = async { join_all(samples).await.into_iter().flatten().max() };
            self.job = Some(Job::spawn(wake, largest));
        }
    }

    pub fn room(&self, docker: &Docker, containers: &[Container]) -> Option<Room> {
        let (each, total) = (self.each?, docker.host_memory?);
        // Of another machine, Docker tells only how much memory it has.
        let available = available_here(total).unwrap_or_else(|| {
            let running = containers.iter().filter(|container| container.phase == Phase::Running);
            total.saturating_sub(running.map(|container| each * u64::from(container.weight)).sum())
        });
        Some(Room { free: available.saturating_sub(total / RESERVE_DIVISOR), each })
    }
}

/// This machine's available memory, if its total shows it to be the engine's host.
fn available_here(engine_total: u64) -> Option<u64> {
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = |key| {
        let line = meminfo.lines().find_map(|line| line.strip_prefix(key))?;
        Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
    };
    bytes("MemAvailable:").filter(|_| bytes("MemTotal:") == Some(engine_total))
}
