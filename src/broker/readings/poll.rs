//! The poll loop of one connection.

use std::time::Duration;

use anyhow::Result;
use tokio::{
    sync::{mpsc, watch},
    time::{MissedTickBehavior, interval, timeout},
};

use super::{
    depth_probe::DepthProbe,
    reader::{POLL_INTERVAL, QueueReader},
};
use crate::{
    broker::{
        amqp::AmqpConnection, stats::StatsCache, timing::TimingCollector, watch_set::WatchSet,
    },
    model::BrokerSnapshot,
};

/// How long the first poll of a new watch set waits for the management API to report the type of
/// each queue. Without the type, a stream would look like a backlog and workers would be started.
const QUEUE_TYPE_TIMEOUT: Duration = Duration::from_secs(2);

/// Sends a snapshot every [`POLL_INTERVAL`]. Returns an error when the connection fails, and `Ok`
/// when `snapshots` is closed.
pub async fn poll_queues(
    amqp: AmqpConnection,
    mut watch_set_updates: watch::Receiver<WatchSet>,
    mut stats_updates: watch::Receiver<StatsCache>,
    snapshots: &mpsc::Sender<Result<BrokerSnapshot>>,
) -> Result<()> {
    let mut probe = DepthProbe::new(amqp.clone());
    let mut reader = QueueReader::default();
    let mut timing = TimingCollector::default();
    let mut watch_set = WatchSet::default();
    watch_set_updates.mark_changed();

    let mut ticks = interval(POLL_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        if watch_set_updates.has_changed()? {
            watch_set = watch_set_updates.borrow_and_update().clone();
            timing.set_sources(&amqp.connection, &watch_set.timing_sources);
            let types_known =
                stats_updates.wait_for(|stats| stats.has_management_result_for(&watch_set.queues));
            drop(timeout(QUEUE_TYPE_TIMEOUT, types_known).await);
        }
        // The statistics are copied before the depths are read. Newer counters could include a
        // delivered message that the depth still shows as ready, which would count it twice.
        let stats = stats_updates.borrow().clone();
        let mut snapshot = take_snapshot(&mut reader, &mut probe, &watch_set, &stats).await?;
        timing.drain_into(&mut snapshot);
        if snapshots.send(Ok(snapshot)).await.is_err() {
            return Ok(());
        }
    }
}

/// Takes a single snapshot, which has no timing reports.
pub async fn read_queues_once(
    amqp: &AmqpConnection,
    watch_set: &WatchSet,
    stats: &StatsCache,
) -> Result<BrokerSnapshot> {
    let mut probe = DepthProbe::new(amqp.clone());
    take_snapshot(&mut QueueReader::default(), &mut probe, watch_set, stats).await
}

async fn take_snapshot(
    reader: &mut QueueReader,
    probe: &mut DepthProbe,
    watch_set: &WatchSet,
    stats: &StatsCache,
) -> Result<BrokerSnapshot> {
    Ok(BrokerSnapshot {
        queues: reader.read(probe, watch_set, stats).await?,
        all_apis_error: stats.all_apis_error(),
        listing_error: stats.listing_error(),
        alarm: stats.resource_alarm.clone(),
        ..BrokerSnapshot::default()
    })
}
