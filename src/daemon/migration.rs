//! Divides a pool's desired count between the leader's Docker engine and those of other hosts.
//!
//! Only the leader starts workers, and only on its own engine. So after a takeover the workers move
//! there as in a rolling update: a batch is started, and as it begins to consume, the other host
//! drains as many. At `max` the other host drains one worker first.

use crate::model::{DesiredState, ObservedWorkers, Worker, WorkerWarning};

/// The workers move in this many batches.
const BATCHES: u32 = 4;

/// A pool's workers on one other engine.
pub(super) struct RemoteHost<'a> {
    pub workers: &'a [Worker],
    /// Whether a standby on that host is listening. Otherwise its workers stay.
    pub takes_orders: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct MigrationStep {
    /// For the leader's own reconciler.
    pub local: DesiredState,
    /// For each remote host, the count that it is to drain down to. `None` is no order.
    pub keep: Vec<Option<u32>>,
}

/// All three are sums of weights.
struct Totals {
    consuming: u32,
    /// Consuming, or about to.
    capacity: u32,
    /// What counts towards `max`.
    all: u32,
}

impl Totals {
    fn of<'a>(workers: impl IntoIterator<Item = &'a Worker>) -> Self {
        let workers = Vec::from_iter(workers.into_iter().cloned());
        let fleet = ObservedWorkers { workers, ..ObservedWorkers::default() }.fleet();
        Self {
            consuming: fleet.consuming(),
            capacity: fleet.size(),
            all: fleet.size() + fleet.draining,
        }
    }
}

/// `desired` is for the whole pool, and `local` are the workers on the leader's engine.
pub(super) fn plan(
    desired: DesiredState,
    local: &ObservedWorkers,
    hosts: &[RemoteHost],
) -> MigrationStep {
    // Where the operator has stopped the service, nothing would replace the drained workers.
    let gives_orders = !desired.scale_in_blocked && !local.stopped;
    let is_movable = |host: &RemoteHost| gives_orders && host.takes_orders;
    let movable_workers = || hosts.iter().filter(|it| is_movable(it)).flat_map(|it| it.workers);
    let here = Totals::of(&local.workers);
    let remote = Totals::of(hosts.iter().flat_map(|host| host.workers));
    let movable = Totals::of(movable_workers());

    let final_count = desired.count.saturating_sub(remote.capacity - movable.capacity);
    let heaviest = movable_workers().map(|worker| worker.weight).max().unwrap_or(0);
    let batch = final_count.div_ceil(BATCHES).max(heaviest);
    let with_next_batch = (final_count + batch).saturating_sub(movable.capacity);
    let count = with_next_batch.max(here.capacity).min(final_count);

    let is_at_max = here.all + remote.all >= desired.max;
    let nothing_is_changing = here.all == here.consuming && movable.all == movable.capacity;
    let can_start = !local.warnings.iter().any(WorkerWarning::is_failure);
    let mut must_make_room = is_at_max && count > here.capacity && nothing_is_changing && can_start;

    let mut still_needed = final_count.saturating_sub(here.consuming);
    let mut keep = Vec::new();
    for host in hosts {
        if !is_movable(host) {
            keep.push(None);
            continue;
        }
        let capacity = Totals::of(host.workers).capacity;
        let mut kept = capacity.min(still_needed);
        still_needed -= kept;
        if must_make_room && let Some(lightest) = host.workers.iter().map(|it| it.weight).min() {
            kept = kept.min(capacity - lightest);
            must_make_room = false;
        }
        keep.push(Some(kept));
    }
    let max = desired.max.saturating_sub(remote.all);
    MigrationStep { local: DesiredState { count, max, ..desired }, keep }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::WorkerState;

    /// One character for each worker: a digit is the weight of a running one, `s` is starting and
    /// `d` is draining.
    fn workers(text: &str) -> Vec<Worker> {
        let worker = |symbol: char| {
            let state = match symbol {
                's' => WorkerState::Starting,
                'd' => WorkerState::Draining,
                _ => WorkerState::Running,
            };
            Worker { name: String::new(), state, weight: symbol.to_digit(10).unwrap_or(1) }
        };
        text.chars().map(worker).collect()
    }

    fn observed(text: &str) -> ObservedWorkers {
        ObservedWorkers { workers: workers(text), ..ObservedWorkers::default() }
    }

    fn desired(count: u32, max: u32) -> DesiredState {
        DesiredState { count, max, ..DesiredState::default() }
    }

    fn plan_for_one_host(
        desired: DesiredState,
        local: &ObservedWorkers,
        remote: &str,
    ) -> MigrationStep {
        plan(desired, local, &[RemoteHost { workers: &workers(remote), takes_orders: true }])
    }

    #[test]
    fn the_other_host_drains_as_the_leader_s_workers_begin_to_consume() {
        // The count and `max`, the workers here and there, and then the local count and `max`, and
        // what the other host keeps.
        for (count, max, here, there, expected) in [
            (3, 10, "", "111", (1, 7, 3)),
            (3, 10, "s", "111", (1, 7, 3)),
            (3, 10, "1", "111", (1, 7, 2)),
            (3, 10, "1", "11d", (2, 7, 2)),
            (3, 10, "111", "d", (3, 9, 0)),
            (8, 10, "", "11", (8, 8, 2)),
            (1, 10, "", "111", (0, 7, 1)),
            (0, 10, "", "111", (0, 7, 0)),
            (3, 3, "111", "111", (3, 0, 0)),
            (4, 10, "", "4", (4, 6, 4)),
            // At `max`, one worker at a time makes room.
            (3, 3, "", "111", (1, 0, 2)),
            (3, 3, "", "11d", (2, 0, 2)),
            (3, 3, "s", "11", (2, 1, 2)),
            (3, 3, "1", "11", (2, 1, 1)),
            (6, 6, "", "24", (4, 0, 4)),
        ] {
            let step = plan_for_one_host(desired(count, max), &observed(here), there);
            let actual = (step.local.count, step.local.max, step.keep[0].unwrap());
            assert_eq!(actual, expected, "{count} of {max}, `{here}` here and `{there}` there");
        }
    }

    #[test]
    fn workers_that_nobody_can_drain_count_and_are_not_replaced() {
        let (silent, listening) = (workers("11"), workers("1"));
        let hosts = [
            RemoteHost { workers: &silent, takes_orders: false },
            RemoteHost { workers: &listening, takes_orders: true },
        ];
        let step = plan(desired(4, 6), &observed("11"), &hosts);
        assert_eq!(step, MigrationStep { local: desired(2, 3), keep: vec![None, Some(0)] });
    }

    #[test]
    fn no_worker_is_drained_that_the_leader_could_not_replace() {
        let blocked = DesiredState { scale_in_blocked: true, ..desired(3, 3) };
        assert_eq!(plan_for_one_host(blocked, &observed(""), "111").keep, [None]);
        let stopped = ObservedWorkers { stopped: true, ..observed("") };
        assert_eq!(plan_for_one_host(desired(0, 3), &stopped, "111").keep, [None]);
        let warnings = vec![WorkerWarning::CannotStart("no image".into())];
        let failing = ObservedWorkers { warnings, ..observed("") };
        assert_eq!(plan_for_one_host(desired(3, 3), &failing, "111").keep, [Some(3)]);
    }

    #[test]
    fn every_migration_ends_and_keeps_both_the_capacity_and_max() {
        for (max, count, at_first) in itertools::iproduct!(1..=9, 0..=9, 0..=9) {
            if count > max || at_first > max {
                continue;
            }
            let mut here = String::new();
            let mut there = "1".repeat(at_first as usize);
            for _ in 0..40 {
                let step = plan_for_one_host(desired(count, max), &observed(&here), &there);
                let wanted = step.local.count.min(step.local.max) as usize;
                here = "1".repeat(here.len()) + &"s".repeat(wanted.saturating_sub(here.len()));
                let kept = step.keep[0].unwrap() as usize;
                there = "1".repeat(kept) + &"d".repeat(there.matches('1').count() - kept);

                let all = format!("{here}{there}");
                let may_lack = u32::from(count == max);
                assert!(all.len() as u32 <= max);
                assert!(all.matches('1').count() as u32 + may_lack >= count.min(at_first), "{all}");
            }
            assert_eq!((here, there), ("1".repeat(count as usize), String::new()));
        }
    }
}
