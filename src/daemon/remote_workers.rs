//! One pool's workers on the Docker engines of other instances.
//!
//! They are part of the pool for the control loop, and hidden from this instance's reconciler.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{
    election::PEER_TIMEOUT,
    instance_report::{DrainOrder, REPORT_LIFETIME},
    migration::{self, RemoteHost},
};
use crate::model::{
    DesiredState, ObservedWorkers, QueueActivity, Worker, WorkerState, WorkerWarning,
};

/// The broker does not show a worker that is starting, draining or polling. Once its host is
/// silent, such a worker counts for this long.
const UNSEEN_WORKER_TIME: Duration = Duration::from_secs(10);
/// For this long, any consumer may be a worker of a silent host. By then the estimate of the
/// external consumers has settled, and those no longer vouch for it.
const ANY_CONSUMER_TIME: Duration = Duration::from_mins(1);

/// By the id of the engine.
#[derive(Default)]
pub(super) struct RemoteWorkers(BTreeMap<String, EngineWorkers>);

struct EngineWorkers {
    workers: Vec<Worker>,
    reporter: Reporter,
    reported_at: Instant,
    /// Since when a report could have arrived and has not. None can while the broker is lost.
    silent_since: Instant,
    /// Whether the control loop has been shown this engine's workers.
    is_known: bool,
}

/// The instance that has reported an engine's workers.
#[derive(Clone, Copy)]
pub(super) struct Reporter {
    pub id: u64,
    pub is_standby: bool,
    pub uptime: Duration,
}

impl EngineWorkers {
    fn is_current(&self) -> bool {
        self.reported_at.elapsed() < REPORT_LIFETIME
    }

    /// Keeps the workers that `consumers` can vouch for.
    fn keep_vouched_for(&mut self, mut consumers: u32) {
        let keeps_unseen = self.silent_since.elapsed() < UNSEEN_WORKER_TIME;
        self.workers.sort_by_key(|worker| worker.state != WorkerState::Running);
        self.workers.retain_mut(|worker| {
            let may_consume =
                !matches!(worker.state, WorkerState::Draining | WorkerState::Disconnected);
            if may_consume && consumers > 0 {
                consumers -= 1;
                worker.state = WorkerState::Running;
                return true;
            }
            worker.state != WorkerState::Running && keeps_unseen
        });
    }
}

impl RemoteWorkers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Of several instances on one engine, the first is listened to until it falls silent, so that
    /// only one of them gets orders.
    pub fn record(&mut self, engine: &str, reporter: Reporter, workers: Vec<Worker>) {
        if self.0.get(engine).is_some_and(|it| it.is_current() && it.reporter.id != reporter.id) {
            return;
        }
        let now = Instant::now();
        let is_known = self.0.get(engine).is_some_and(|entry| entry.is_known);
        let entry =
            EngineWorkers { workers, reporter, reported_at: now, silent_since: now, is_known };
        self.0.insert(engine.into(), entry);
    }

    /// Whether another engine has turned up since the last call, with workers that already consume.
    pub fn take_discovery(&mut self, local: &ObservedWorkers) -> bool {
        let mut found_consumers = false;
        for (_, entry) in self.0.iter_mut().filter(|(engine, _)| is_remote(engine, local)) {
            found_consumers |= !entry.is_known && count_running(&entry.workers) > 0;
            entry.is_known = true;
        }
        found_consumers
    }

    /// Forgets the workers that are gone. An instance that falls silent may be restarting, or its
    /// whole host may be down. So its workers count for as long as the broker shows enough consumers.
    pub fn prune(&mut self, local: &ObservedWorkers, activity: Option<QueueActivity>) {
        self.0.retain(|engine, _| is_remote(engine, local));
        let Some(activity) = activity else {
            self.0.values_mut().for_each(|entry| entry.silent_since = Instant::now());
            return;
        };
        let is_silent = |entry: &EngineWorkers| entry.silent_since.elapsed() >= REPORT_LIFETIME;
        let reporting = self.0.values().filter(|entry| !is_silent(entry));
        let mut explained =
            count_running(local.workers.iter().chain(reporting.flat_map(|entry| &entry.workers)));
        for entry in self.0.values_mut().filter(|entry| is_silent(entry)) {
            let silence = entry.silent_since.elapsed();
            if activity.polling && silence < UNSEEN_WORKER_TIME {
                continue;
            }
            let subscribed = if silence < ANY_CONSUMER_TIME {
                activity.max_subscribed_workers
            } else {
                activity.subscribed_workers
            };
            entry.keep_vouched_for(subscribed.saturating_sub(explained));
            explained += count_running(&entry.workers);
        }
        self.0.retain(|_, entry| entry.is_current() || !entry.workers.is_empty());
    }

    /// The whole pool: the `local` workers, and those on other engines.
    pub fn added_to(&self, local: &ObservedWorkers) -> ObservedWorkers {
        let mut all = local.clone();
        let mut any_is_abandoned = false;
        for (_, entry) in self.0.iter().filter(|(engine, _)| is_remote(engine, local)) {
            all.workers.extend(entry.workers.iter().cloned());
            any_is_abandoned |= entry.silent_since.elapsed() >= PEER_TIMEOUT;
        }
        if any_is_abandoned {
            let text = "workers on another host count towards max and cannot be drained, as no \
                        queuepace there reports them: start it and check its engine, or stop them";
            all.warnings.push(WorkerWarning::Notice(text.into()));
        }
        all
    }

    /// The activity without the consumers of other hosts, which the reconciler would otherwise
    /// credit to its own workers.
    pub fn subtracted_from(&self, activity: QueueActivity) -> QueueActivity {
        let remote = count_running(self.0.values().flat_map(|entry| &entry.workers));
        let consumers_per_worker = activity.consumers / activity.max_subscribed_workers.max(1);
        QueueActivity {
            consumers: activity.consumers.saturating_sub(remote * consumers_per_worker),
            subscribed_workers: activity.subscribed_workers.saturating_sub(remote),
            max_subscribed_workers: activity.max_subscribed_workers.saturating_sub(remote),
            ..activity
        }
    }

    /// Divides the pool's desired state into that of the `local` workers, and the standbys' orders.
    pub fn divide(
        &self,
        desired: DesiredState,
        local: &ObservedWorkers,
    ) -> (DesiredState, Vec<DrainOrder>) {
        let hosts = Vec::from_iter(self.0.values().map(|entry| RemoteHost {
            workers: &entry.workers,
            takes_orders: entry.is_current() && entry.reporter.is_standby,
        }));
        let step = migration::plan(desired, local, &hosts);
        let orders = self.0.values().zip(step.keep).filter_map(|(entry, keep)| {
            let Reporter { id, uptime, .. } = entry.reporter;
            Some(DrainOrder {
                to: id,
                keep: keep?,
                idle: desired.idle,
                signal_response: desired.signal_response,
                in_reply_to: uptime,
            })
        });
        (step.local, orders.collect())
    }
}

/// Without its own engine's id, an instance cannot tell whether it sees the same workers.
fn is_remote(engine: &str, local: &ObservedWorkers) -> bool {
    local.engine_id.as_deref().is_some_and(|own| own != engine)
}

fn count_running<'a>(workers: impl IntoIterator<Item = &'a Worker>) -> u32 {
    workers.into_iter().filter(|worker| worker.state == WorkerState::Running).count() as u32
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const STANDBY: Reporter = Reporter { id: 7, is_standby: true, uptime: Duration::ZERO };

    fn workers(count: usize, state: WorkerState) -> Vec<Worker> {
        vec![Worker { name: "worker".into(), state, weight: 1 }; count]
    }

    fn local(running: usize) -> ObservedWorkers {
        let workers = workers(running, WorkerState::Running);
        ObservedWorkers { workers, engine_id: Some("here".into()), ..ObservedWorkers::default() }
    }

    fn activity(consumers: u32, external: u32) -> QueueActivity {
        QueueActivity {
            consumers,
            subscribed_workers: consumers - external,
            max_subscribed_workers: consumers,
            ..QueueActivity::default()
        }
    }

    /// The size of a pool with one local worker, after this many more seconds without a report.
    async fn size_after(
        remote: &mut RemoteWorkers,
        seconds: u64,
        shown: Option<QueueActivity>,
    ) -> u32 {
        sleep(Duration::from_secs(seconds)).await;
        remote.prune(&local(1), shown);
        remote.added_to(&local(1)).fleet().size()
    }

    #[tokio::test(start_paused = true)]
    async fn the_workers_of_a_silent_host_count_while_the_broker_shows_their_consumers() {
        let mut remote = RemoteWorkers::default();
        remote.record("there", STANDBY, workers(3, WorkerState::Running));
        assert_eq!(size_after(&mut remote, 2, Some(activity(0, 0))).await, 4);
        assert_eq!(size_after(&mut remote, 3600, Some(activity(4, 0))).await, 4);
        assert_eq!(remote.added_to(&local(1)).warnings.len(), 1);
        let desired = DesiredState { count: 5, max: 5, ..DesiredState::default() };
        let (own, orders) = remote.divide(desired, &local(1));
        assert_eq!((own.count, own.max, orders), (2, 2, vec![]));

        assert_eq!(size_after(&mut remote, 1, Some(activity(2, 0))).await, 2);
        assert_eq!(size_after(&mut remote, 1, Some(activity(6, 5))).await, 1);
        assert!(remote.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_worker_that_was_starting_counts_briefly_unless_it_begins_to_consume() {
        let mut remote = RemoteWorkers::default();
        remote.record("there", STANDBY, workers(2, WorkerState::Starting));
        assert_eq!(size_after(&mut remote, 5, Some(activity(1, 0))).await, 3);
        assert_eq!(size_after(&mut remote, 5, Some(activity(2, 0))).await, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_of_the_broker_is_not_the_silence_of_a_host() {
        let mut remote = RemoteWorkers::default();
        remote.record("there", STANDBY, workers(3, WorkerState::Running));
        assert_eq!(size_after(&mut remote, 60, None).await, 4);
        assert_eq!(size_after(&mut remote, 2, Some(activity(0, 0))).await, 4);
    }

    #[tokio::test(start_paused = true)]
    async fn each_other_engine_counts_once_and_its_consumers_are_hidden_from_the_reconciler() {
        let mut remote = RemoteWorkers::default();
        remote.record("here", STANDBY, workers(1, WorkerState::Running));
        remote.record("there", STANDBY, workers(2, WorkerState::Running));
        remote.record("there", Reporter { id: 8, ..STANDBY }, workers(2, WorkerState::Running));
        assert_eq!(size_after(&mut remote, 0, Some(activity(3, 0))).await, 3);
        assert_eq!(remote.subtracted_from(activity(4, 1)), activity(2, 1));
        let (_, orders) = remote.divide(DesiredState::default(), &local(1));
        assert_eq!(Vec::from_iter(orders.iter().map(|order| order.to)), [STANDBY.id]);
    }
}
