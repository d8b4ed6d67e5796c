//! The checks for bottlenecks, except saturation, which takes experiments to detect.

use crate::model::{Bottleneck, Metrics, Seconds, Sla};

/// A bottleneck that a check has found.
#[derive(Clone, Copy)]
pub(super) struct BottleneckDiagnosis {
    pub bottleneck: Bottleneck,
    /// The most workers that are useful while it lasts, external ones included. `None` if the
    /// bottleneck is only reported, and does not limit scaling.
    pub useful_workers: Option<f64>,
}

pub(super) fn single_active_consumer(metrics: &Metrics) -> Option<BottleneckDiagnosis> {
    metrics.single_active.then_some(BottleneckDiagnosis {
        bottleneck: Bottleneck::SingleActive,
        useful_workers: Some(1.0),
    })
}

/// Detects a poison message, which workers keep requeueing.
pub(super) fn redelivery_loop(metrics: &Metrics) -> Option<BottleneckDiagnosis> {
    /// Redeliveries a second.
    const MIN_REDELIVERY_RATE: f64 = 0.5;
    /// Workers that stop requeue their messages once. In a loop, the messages in flight are each
    /// redelivered more than this many times within the window of the rate.
    const MIN_REDELIVERIES_EACH: f64 = 3.0;
    const RATE_WINDOW: Seconds = 10.0;

    let redeliveries = metrics.redelivery_rate?;
    let completions = metrics.completion_rate?;
    let in_flight = metrics.in_flight.unwrap_or(0.0);
    let is_looping = redeliveries > completions.max(MIN_REDELIVERY_RATE)
        && redeliveries * RATE_WINDOW > MIN_REDELIVERIES_EACH * in_flight
        && metrics.backlog() > 0;
    if !is_looping {
        return None;
    }
    // More workers still help the good messages that wait behind the poison message.
    let good_messages_wait = completions > 0.0 && metrics.ready as f64 > metrics.total_workers();
    Some(BottleneckDiagnosis {
        bottleneck: Bottleneck::Poison { redeliveries },
        useful_workers: if good_messages_wait { None } else { Some(1.0) },
    })
}

/// Detects a service time that is above the SLA's limit. The SLA controller then plans for a limit
/// that can be met, so it does not need to be limited.
pub(super) fn slow_service(sla: Option<Sla>, metrics: &Metrics) -> Option<BottleneckDiagnosis> {
    let sla = sla?;
    let service_time = metrics.service?.mean;
    let is_too_slow = service_time > sla.limit() && metrics.stalled_for < service_time;
    is_too_slow.then_some(BottleneckDiagnosis {
        bottleneck: Bottleneck::SlowService { service_time, sla },
        useful_workers: None,
    })
}

/// Detects messages that wait in prefetch buffers for longer than `limit`.
pub(super) fn excessive_prefetch(limit: Seconds, metrics: &Metrics) -> Option<BottleneckDiagnosis> {
    /// The advised prefetch is what a worker finishes in this share of the limit.
    const ADVISED_SHARE_OF_LIMIT: f64 = 0.25;
    /// Workers are useful up to this many times the number that the arrivals keep busy.
    const ARRIVAL_HEADROOM: f64 = 1.5;

    let service = metrics.service?;
    let unacked = metrics.in_flight? as u64;
    let workers = metrics.total_workers();
    let buffered = metrics.waiting_count() - metrics.ready as f64;
    let will_be_late = buffered / (workers * service.throughput()) > limit;
    let is_late = buffered >= 1.0
        && metrics.ready == 0
        && metrics.oldest_age.is_some_and(|age| age > limit)
        && service.buffer_wait() > limit;
    if workers == 0.0 || !(will_be_late || is_late) {
        return None;
    }
    let messages_per_slot = (limit / service.mean * ADVISED_SHARE_OF_LIMIT).max(1.0);
    let advised_prefetch = (service.concurrency * messages_per_slot) as u32;
    // A new worker gets only ready messages, a whole prefetch at a time, and its share of the
    // messages that keep arriving.
    let for_ready = workers + metrics.ready as f64 / service.prefetch;
    let for_arrivals = ARRIVAL_HEADROOM * metrics.traffic.sustained_rate / service.throughput();
    Some(BottleneckDiagnosis {
        bottleneck: Bottleneck::ExcessivePrefetch {
            unacked,
            prefetch: metrics.prefetch,
            advised_prefetch,
        },
        useful_workers: Some(for_ready.max(for_arrivals)),
    })
}

/// Detects workers that hold messages and finish none.
#[derive(Default)]
pub(super) struct StallDetector {
    /// The mean service time before the stall, since a stall inflates the estimate.
    healthy_service_time: Option<Seconds>,
    /// How long messages have been ready during the stall.
    backlog_for: Seconds,
    /// How many messages healthy workers would have finished in that time.
    expected_completions: f64,
}

impl StallDetector {
    /// One or two workers may just have long messages. This many that all finish nothing are stuck.
    const MIN_WORKERS: f64 = 3.0;
    const MIN_EXPECTED_COMPLETIONS: f64 = 20.0;
    /// With other evidence, a stall must last this many service times and this much more.
    const SHORT_STALL_FACTOR: f64 = 3.0;
    const SHORT_STALL_MARGIN: Seconds = 2.0;
    /// Without other evidence, it must last this many service times of at least this length, and
    /// longer than the limit.
    const LONG_STALL_FACTOR: f64 = 10.0;
    const MIN_SERVICE_TIME: Seconds = 1.0;

    /// `span` is the time since the last update.
    pub fn update(&mut self, span: Seconds, metrics: &Metrics) {
        if metrics.stalled_for == 0.0 {
            let healthy_service_time = metrics.service.map(|service| service.mean);
            *self = Self { healthy_service_time, ..Self::default() };
        } else if metrics.ready > 0 {
            self.backlog_for += span;
            if let Some(service_time) = self.healthy_service_time {
                self.expected_completions += span * metrics.total_workers() / service_time;
            }
        }
    }

    pub fn diagnose(&self, limit: Seconds, metrics: &Metrics) -> Option<BottleneckDiagnosis> {
        let unacked = metrics.in_flight? as u64;
        let service_time = self.healthy_service_time.unwrap_or(0.0);
        let short_stall = Self::SHORT_STALL_MARGIN + Self::SHORT_STALL_FACTOR * service_time;
        let long_stall =
            limit.max(Self::LONG_STALL_FACTOR * service_time.max(Self::MIN_SERVICE_TIME));

        let many_are_stalled = metrics.total_workers() >= Self::MIN_WORKERS
            && self.backlog_for >= short_stall
            && self.expected_completions >= Self::MIN_EXPECTED_COMPLETIONS;
        // Under a broker alarm, a worker that publishes is blocked while it holds its message.
        let timeout = if metrics.alarm { short_stall } else { long_stall };
        let is_stuck =
            metrics.total_workers() > 0.0 && (many_are_stalled || metrics.stalled_for > timeout);
        is_stuck.then_some(BottleneckDiagnosis {
            bottleneck: Bottleneck::Stuck { unacked, stalled_for: metrics.stalled_for },
            useful_workers: Some(Self::MIN_WORKERS),
        })
    }
}
