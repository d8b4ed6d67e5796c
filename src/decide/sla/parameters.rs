//! The values that all parts of the SLA controller plan with.

use super::budget::SafetyMargin;
use crate::model::{Seconds, ServiceModel, StartupTime};

/// If the service time alone exceeds the limit, the plan allows a wait of this many service times.
const FALLBACK_WAIT_IN_SERVICE_TIMES: f64 = 2.0;
/// However slow the slowest messages are, a message may wait for this share of the time that the
/// mean service time leaves of the limit.
const MIN_WAIT_SHARE: f64 = 0.3;
/// How long it takes to notice that messages are waiting.
const DETECTION_DELAY: Seconds = 0.5;

pub(super) struct PlanParameters {
    pub limit: Seconds,
    pub margin: SafetyMargin,
    pub service: ServiceModel,
    pub startup: StartupTime,
    /// How long a message may wait for a worker.
    pub allowed_wait: Seconds,
}

impl PlanParameters {
    pub fn new(
        limit: Seconds,
        margin: SafetyMargin,
        service: ServiceModel,
        startup: StartupTime,
    ) -> Self {
        if service.mean >= limit {
            // No number of workers can meet this limit, so it is no reason to scale to the maximum
            // or to keep a reserve. Any share of the messages may be late.
            return Self {
                limit: (FALLBACK_WAIT_IN_SERVICE_TIMES + 1.0) * service.mean,
                margin: SafetyMargin { allowed_late_share: 1.0, delay_factor: 1.0 },
                service,
                startup,
                allowed_wait: FALLBACK_WAIT_IN_SERVICE_TIMES * service.mean,
            };
        }
        let slow_service_time = service.quantile(1.0 - margin.allowed_late_share);
        let wait = (limit - slow_service_time).max(MIN_WAIT_SHARE * (limit - service.mean));
        // Prefetch splits the queue into one buffer for each worker, and some buffers move slowly.
        // The allowed wait shrinks by the extra time that a message spends in a slow buffer.
        let tail_factor = -margin.allowed_late_share.ln() * service.spread / 2.0;
        let buffer_deviation =
            (service.prefetch - service.concurrency).sqrt() / service.throughput();
        let allowed_wait =
            (wait - tail_factor * buffer_deviation).max(wait / (1.0 + 1.5 * tail_factor));
        Self { limit, margin, service, startup, allowed_wait }
    }

    /// Whether a message that finds no worker can still be in time.
    pub fn cold_start_fits(&self) -> bool {
        self.startup.first + self.service.mean < self.limit
    }

    /// The time to notice that messages are waiting, and to start the first worker for them.
    pub fn reaction_time(&self) -> Seconds {
        self.startup.first + DETECTION_DELAY
    }

    /// The share of messages that are late with this wait, and would be in time without it.
    pub fn late_after(&self, wait: Seconds) -> f64 {
        self.service.share_over(self.limit - wait) - self.service.share_over(self.limit)
    }
}
