use super::budget::Margin;
use crate::model::{Seconds, ServiceModel, StartupTime};

/// What the parts of the controller plan with.
pub(super) struct Plan {
    pub limit: Seconds,
    pub margin: Margin,
    pub service: ServiceModel,
    pub startup: StartupTime,
    /// How long a message may wait for a worker.
    pub slack: Seconds,
}

impl Plan {
    pub fn new(
        limit: Seconds,
        margin: Margin,
        service: ServiceModel,
        startup: StartupTime,
    ) -> Self {
        if service.mean >= limit {
            // A limit that no number of workers can meet is no reason to start them all, nor to
            // keep a reserve: any share may be late.
            let margin = Margin { allowance: 1.0, caution: 1.0 };
            return Self {
                limit: 3.0 * service.mean,
                margin,
                service,
                startup,
                slack: 2.0 * service.mean,
            };
        }
        let slow_message = service.quantile(1.0 - margin.allowance);
        let slack = (limit - slow_message).max(0.3 * (limit - service.mean));
        // Prefetch splits the line into one for each worker, and some of those move slowly.
        let bad_luck = -margin.allowance.ln() * service.spread / 2.0;
        let unevenness = (service.prefetch - service.concurrency).sqrt() / service.throughput();
        let slack = (slack - bad_luck * unevenness).max(slack / (1.0 + 1.5 * bad_luck));
        Self { limit, margin, service, startup, slack }
    }

    /// Whether a message that finds no worker can still be in time.
    pub fn start_fits(&self) -> bool {
        self.startup.first + self.service.mean < self.limit
    }

    /// The time to see that messages wait, and to start the first worker for them.
    pub fn reaction(&self) -> Seconds {
        self.startup.first + 0.5
    }

    /// The share of messages that such a wait makes late, of those that would be in time with none.
    pub fn late_after(&self, wait: Seconds) -> f64 {
        self.service.share_over(self.limit - wait) - self.service.share_over(self.limit)
    }
}
