//! Which workers to start.

use std::time::Duration;

use super::{
    container::{ContainerPhase, ContainerRole},
    planner::{ContainerAction, Planner},
    tracked::TrackedContainer,
};
use crate::{
    model::{DesiredState, WorkerWarning},
    workers::docker::names::is_temporary_compose_name,
};

/// A worker that is younger than this may not have allocated its memory yet.
const MEMORY_GROWTH_TIME: Duration = Duration::from_secs(10);
/// Within this time the control loop has seen that a worker is draining or disconnected.
const DRAIN_NOTICE_TIME: Duration = Duration::from_secs(1);
/// A rolling update replaces the workers in this many batches.
const ROLLOUT_BATCHES: u32 = 4;

#[derive(Clone, Copy, Debug)]
pub struct MemoryHeadroom {
    /// The memory that the host can spare.
    pub free_bytes: u64,
    /// The memory that a worker was measured to use for each unit of its weight.
    pub bytes_per_unit: u64,
}

impl Planner {
    /// Plans the starts. `memory` is `None` until a worker's memory has been measured.
    pub fn grow(
        &mut self,
        desired: DesiredState,
        memory: Option<MemoryHeadroom>,
    ) -> Vec<ContainerAction> {
        self.scale_out_warning = None;

        if self.is_backing_off()
            || self.service_is_stopped()
            || self.stop_detector.compose_command_may_be_running(self.now)
        {
            return self.cancel_queued_starts(u32::MAX);
        }
        // Another instance that is cut off from the broker may have started a pool's minimum.
        let beyond_max = self.weight_that_may_run().saturating_sub(desired.max);
        let cancellations = self.cancel_queued_starts(beyond_max);
        if !cancellations.is_empty() {
            return cancellations;
        }
        let retry_in_progress = self.starts_are_failing() && self.any_on_probation();
        if self.version.is_none() || retry_in_progress {
            return Vec::new();
        }
        self.plan_starts(desired, memory)
    }

    /// Cancels the newest queued starts, until they add up to `weight` or none is left.
    fn cancel_queued_starts(&self, mut weight: u32) -> Vec<ContainerAction> {
        let mut actions = Vec::new();
        for container in self.containers.iter().rev() {
            if weight > 0 && container.phase == ContainerPhase::Queued {
                actions.push(ContainerAction::CancelStart(container.id.clone()));
                weight = weight.saturating_sub(container.weight);
            }
        }
        actions
    }

    /// The containers that the engine may still be starting, for a request that timed out or for
    /// another queuepace process. Only their removal proves that it is not.
    fn weight_maybe_starting(&self) -> u32 {
        self.weight_of(|container| {
            container.role == ContainerRole::Disposable
                && container.phase == ContainerPhase::Created
        })
    }

    fn weight_that_may_run(&self) -> u32 {
        self.weight_of(TrackedContainer::counts_towards_max) + self.weight_maybe_starting()
    }

    fn any_on_probation(&self) -> bool {
        self.weight_of(TrackedContainer::is_on_probation) > 0
    }

    fn plan_starts(
        &mut self,
        desired: DesiredState,
        memory: Option<MemoryHeadroom>,
    ) -> Vec<ContainerAction> {
        // The desired count may have been chosen while these workers still counted as capacity.
        // Replacing them at once could then exceed a limit that the pool shares with others.
        let just_stopped = self.weight_of(|container| {
            let time = container.running_worker().and_then(|it| it.time_without_capacity(self.now));
            !container.outdated && time.is_some_and(|time| time < DRAIN_NOTICE_TIME)
        });
        let capacity = self.weight_of(TrackedContainer::counts_towards_desired);
        let missing = desired.count.saturating_sub(capacity + just_stopped);
        let surge = self.rollout_surge(desired).saturating_sub(just_stopped);
        let mut to_start = missing.max(surge).min(self.starts_with_work(capacity < desired.min));
        let mut left_below_max = desired.max.saturating_sub(self.weight_that_may_run());
        let mut left_in_memory = memory.map_or(u32::MAX, |memory| self.weight_that_fits(memory));
        // The guard is only an estimate, so it never withholds the minimum or the first worker.
        let guaranteed = desired.min.max(1).saturating_sub(capacity);
        if guaranteed > 0 {
            let lightest = self.settings.weights.iter().copied().min().unwrap_or(1);
            left_in_memory = left_in_memory.max(guaranteed.next_multiple_of(lightest));
        }
        let mut restartable = self.containers.iter().filter(|container| can_restart(container));

        let mut actions = Vec::new();
        while to_start > 0 && left_below_max > 0 {
            let needed = to_start.min(left_below_max);
            let Some(weight) = self.choose_weight(needed, left_in_memory) else {
                self.scale_out_warning = Some(WorkerWarning::HostMemoryFull);
                break;
            };
            actions.push(match restartable.next() {
                Some(container) => ContainerAction::StartExisting(container.id.clone()),
                None => ContainerAction::Create(weight),
            });
            to_start = to_start.saturating_sub(weight);
            left_below_max = left_below_max.saturating_sub(weight);
            left_in_memory -= weight;
            // After a failure, workers are tried one at a time.
            if self.starts_are_failing() {
                break;
            }
        }

        let is_full = left_below_max == 0 && self.weight_maybe_starting() == 0;
        if missing > 0 && to_start > 0 && is_full && desired.count <= desired.max {
            self.scale_out_warning = Some(WorkerWarning::WaitsForDrain);
        }
        actions
    }

    /// How many more workers would find a message, if workers exit when they find none.
    fn starts_with_work(&self, is_below_min: bool) -> u32 {
        let workers_subscribe = self.matcher.workers_subscribe();
        let is_on_demand = self.on_demand.is_on_demand(self.now, workers_subscribe, is_below_min);
        let Some(activity) = self.matcher.activity().filter(|_| is_on_demand) else {
            return u32::MAX;
        };
        let about_to_ask = self.weight_of(|it| it.counts_towards_desired() && !it.has_consumed());
        u32::try_from(activity.ready).unwrap_or(u32::MAX).saturating_sub(about_to_ask)
    }

    /// The weight to start beyond the desired count, so that outdated workers can be stopped. The
    /// next batch starts when the last one has passed its probation, and the workers that it
    /// replaces have been stopped.
    pub(super) fn rollout_surge(&self, desired: DesiredState) -> u32 {
        // An outdated worker that ignores its stop signal is already being replaced.
        let remaining = self.weight_of(|it| {
            it.counts_towards_desired() && (it.is_starting_or_running() || !it.outdated)
        });
        let can_stop_one = self.containers.iter().any(|container| {
            container.outdated
                && container.counts_towards_desired()
                && container.is_starting_or_running()
                && remaining - container.weight >= desired.count
        });
        if desired.scale_in_blocked || self.any_on_probation() || can_stop_one {
            return 0;
        }
        let up_to_date =
            self.weight_of(|container| container.counts_towards_desired() && !container.outdated);
        let batch = desired.count.div_ceil(ROLLOUT_BATCHES);
        desired.count.saturating_sub(up_to_date).min(batch)
    }

    fn weight_that_fits(&self, memory: MemoryHeadroom) -> u32 {
        let still_growing = self.weight_of(|container| {
            container.is_starting_or_running()
                && container.time_in_state(self.now) < MEMORY_GROWTH_TIME
        });
        let units = memory.free_bytes / memory.bytes_per_unit.max(1);
        u32::try_from(units).unwrap_or(u32::MAX).saturating_sub(still_growing)
    }

    /// Among the sizes that fit in memory, the largest that does not exceed `needed`, or else the
    /// smallest.
    fn choose_weight(&self, needed: u32, fits_in_memory: u32) -> Option<u32> {
        let weights = self.settings.weights.iter().copied();
        let fitting = weights.filter(|weight| *weight <= fits_in_memory);
        let largest_needed = fitting.clone().filter(|weight| *weight <= needed).max();
        largest_needed.or(fitting.min())
    }
}

fn can_restart(container: &TrackedContainer) -> bool {
    container.role != ContainerRole::Disposable
        && !container.counts_towards_max()
        && !container.outdated
        && !container.is_stopped_by_operator()
        // In a redeploy, Compose creates the replacement under a temporary name, and starts it
        // itself once the previous container has released its port.
        && !is_temporary_compose_name(&container.name)
}
