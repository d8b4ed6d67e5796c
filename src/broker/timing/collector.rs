//! Consumes each timing source in a background task, and adds the results to the snapshots.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use chrono::Utc;
use futures_util::StreamExt;
use lapin::{Connection, Consumer, message::Delivery, options::BasicAckOptions};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    audit,
    celery::CeleryTracker,
    parse::unix_seconds,
    report_buffer::ReportBuffer,
    subscription::{prefetch_count, subscribe, subscription_queue_name},
    worker_reports,
};
use crate::{
    broker::watch_set::QueueSelector,
    model::{BrokerSnapshot, TimingSource, TimingWarning, Warning},
    supervisor::Supervisor,
};

const RESUBSCRIBE_DELAY: Duration = Duration::from_secs(5);
/// A user may lack the permission for the optional reports for good, and the broker logs each
/// rejection. So the delay between those attempts doubles, up to this.
const MAX_OPTIONAL_RESUBSCRIBE_DELAY: Duration = Duration::from_secs(30);
/// Deliveries are acked in batches, this many times for each prefetch window.
const ACKS_PER_PREFETCH_WINDOW: u16 = 4;
/// An incomplete batch is acked after this long without a delivery, because the broker closes a
/// channel that leaves a message unacked for too long.
const IDLE_ACK_DELAY: Duration = Duration::from_secs(5);

/// Collects the timing reports of all sources on one connection.
#[derive(Default)]
pub struct TimingCollector {
    consumers: BTreeMap<TimingSource, TimingConsumer>,
}

struct TimingConsumer {
    state: Arc<Mutex<TimingSourceState>>,
    _task: AbortOnDropHandle<()>,
}

/// What the background task has received from its source.
#[derive(Default)]
struct TimingSourceState {
    buffer: ReportBuffer,
    /// Stays empty unless the source is Celery.
    celery: CeleryTracker,
    subscribe_error: Option<String>,
}

impl TimingCollector {
    /// Starts and stops consumers to match `sources`. A consumer that remains keeps its state.
    pub fn set_sources(
        &mut self,
        connection: &Arc<Connection>,
        sources: &BTreeMap<TimingSource, QueueSelector>,
    ) {
        self.consumers.retain(|source, _| sources.contains_key(source));
        for (source, queues) in sources {
            let consumer = self
                .consumers
                .entry(source.clone())
                .or_insert_with(|| TimingConsumer::spawn(connection.clone(), source.clone()));
            lock(&consumer.state).buffer.queues = queues.clone();
        }
    }

    /// Moves the reports that have arrived since the last call into `snapshot`, adds the current
    /// warnings, and corrects the queue readings for Celery tasks that are not yet due.
    pub fn drain_into(&self, snapshot: &mut BrokerSnapshot) {
        let now = unix_seconds(Utc::now());
        for (source, consumer) in &self.consumers {
            let TimingSourceState { buffer, celery, subscribe_error } = &mut *lock(&consumer.state);
            for (queue, reports) in buffer.take_reports() {
                snapshot.reports.entry(queue).or_default().extend(reports);
            }
            for (queue, tasks) in celery.unfinished_tasks(now) {
                if buffer.queues.matches(queue)
                    && let Some(Ok(reading)) = snapshot.queues.get_mut(queue)
                {
                    tasks.apply_to(reading);
                }
            }
            let mut warn = |queue, warning| {
                let source = source.clone();
                snapshot.timing_warnings.push(TimingWarning { source, queue, warning });
            };
            for (queue, warning) in buffer.warnings(now) {
                warn(queue, warning);
            }
            if let Some(error) = subscribe_error {
                warn(None, Warning::Broker(error.clone()));
            }
        }
    }
}

impl TimingConsumer {
    fn spawn(connection: Arc<Connection>, source: TimingSource) -> Self {
        let state = Arc::<Mutex<TimingSourceState>>::default();
        let task_state = state.clone();
        let task = tokio::spawn(async move {
            let supervisor = Supervisor::new("the consumer of timing reports");
            supervisor.run(|| consume_with_retries(&connection, &source, &task_state)).await;
        });
        Self { state, _task: AbortOnDropHandle::new(task) }
    }
}

impl TimingSourceState {
    fn handle_delivery(&mut self, source: &TimingSource, delivery: &Delivery) {
        let now = unix_seconds(Utc::now());
        let buffer = &mut self.buffer;
        match source {
            TimingSource::Reports => {
                worker_reports::ingest(delivery.routing_key.as_str(), &delivery.data, now, buffer);
            }
            TimingSource::Audit { .. } => {
                audit::ingest(delivery.properties.headers().as_ref(), now, buffer);
            }
            TimingSource::Celery => self.celery.ingest(&delivery.data, now, buffer),
        }
    }
}

/// A panic of the consumer must not spread to the queue readings, which take this lock too.
fn lock(state: &Mutex<TimingSourceState>) -> MutexGuard<'_, TimingSourceState> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn consume_with_retries(
    connection: &Connection,
    source: &TimingSource,
    state: &Mutex<TimingSourceState>,
) {
    // This may be a restart after a panic, which has missed events too.
    lock(state).celery = CeleryTracker::default();
    let queue = subscription_queue_name();
    let mut delay = RESUBSCRIBE_DELAY;
    let mut reports_were_rejected = false;
    loop {
        match subscribe(connection, source, &queue).await {
            // The channel is kept until the consumer ends, because closing it deletes the queue.
            Ok((_channel, consumer)) => {
                if mem::take(&mut reports_were_rejected) {
                    tracing::info!("workers' reports can be received now");
                }
                delay = RESUBSCRIBE_DELAY;
                lock(state).subscribe_error = None;
                drop(consume(consumer, source, state).await);
                // Events are missed until the next subscription, so the tracked tasks are invalid.
                lock(state).celery = CeleryTracker::default();
            }
            // Workers' reports are optional, so their absence is no warning.
            Err(error) if *source == TimingSource::Reports => {
                if mem::replace(&mut reports_were_rejected, true) {
                    delay = (2 * delay).min(MAX_OPTIONAL_RESUBSCRIBE_DELAY);
                } else {
                    tracing::info!("{error}");
                }
            }
            Err(error) => lock(state).subscribe_error = Some(error.to_string()),
        }
        sleep(delay).await;
    }
}

/// Handles deliveries until the consumer is cancelled or fails. They are acked manually, so that
/// the prefetch count limits how many are in flight.
async fn consume(
    consumer: Consumer,
    source: &TimingSource,
    state: &Mutex<TimingSourceState>,
) -> lapin::Result<()> {
    let prefetch = prefetch_count(source);
    let mut batches = consumer.ready_chunks(prefetch.into());
    let mut latest_acker = None;
    let mut unacked_count = 0;
    loop {
        let should_ack = match timeout(IDLE_ACK_DELAY, batches.next()).await {
            Ok(None) => return Ok(()),
            Ok(Some(batch)) => {
                let mut state = lock(state);
                for delivery in batch {
                    let delivery = delivery?;
                    state.handle_delivery(source, &delivery);
                    latest_acker = Some(delivery.acker);
                    unacked_count += 1;
                }
                unacked_count >= prefetch / ACKS_PER_PREFETCH_WINDOW
            }
            Err(_idle) => true,
        };
        if should_ack && let Some(acker) = latest_acker.take() {
            acker.ack(BasicAckOptions { multiple: true }).await?;
            unacked_count = 0;
        }
    }
}
