//! Workers that exit after some number of messages spend part of their time starting again.

use crate::model::{Seconds, StartupTime};

/// Older observations lose about two thirds of their weight within this many messages.
const MEMORY_MESSAGES: f64 = 200.0;

#[derive(Default)]
pub(super) struct TurnoverEstimator {
    retired_workers: f64,
    messages: f64,
}

impl TurnoverEstimator {
    pub fn record_retired_workers(&mut self, count: u64) {
        self.retired_workers += count as f64;
    }

    pub fn record_finished(&mut self, messages: f64) {
        if self.retired_workers > 0.0 {
            let decay = (-messages / MEMORY_MESSAGES).exp();
            self.retired_workers *= decay;
            self.messages *= decay;
        }
        self.messages = (self.messages + messages).min(MEMORY_MESSAGES);
    }

    /// The start-up time that falls to each message.
    pub fn overhead(&self, startup: Option<StartupTime>) -> Seconds {
        let starts_per_message = (self.retired_workers / self.messages.max(1.0)).min(1.0);
        starts_per_message * startup.unwrap_or(StartupTime::ASSUMED).first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_is_shared_among_the_messages_of_one_worker_until_workers_stop_exiting() {
        let startup = Some(StartupTime { first: 20.0, per_additional_worker: 0.0 });
        let mut turnover = TurnoverEstimator::default();
        for _ in 0..50 {
            turnover.record_finished(10.0);
            turnover.record_retired_workers(1);
        }
        assert!((turnover.overhead(startup) - 2.0).abs() < 0.1);
        turnover.record_finished(2000.0);
        assert!(turnover.overhead(startup) < 0.001);
    }
}
