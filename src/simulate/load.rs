//! The messages that a simulation plays.

use crate::model::{Seconds, Sla};

/// The simulated time between two decisions of the scaler.
pub const TICK: Seconds = 0.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message {
    pub at: Seconds,
    /// Its service time.
    pub work: Seconds,
}

/// The messages of one run, in order of arrival.
pub struct Load {
    pub messages: Vec<Message>,
    /// The run lasts at least this long.
    pub length: Seconds,
}

impl Load {
    /// The workers that are busy, on average, with what arrives in the first `span`.
    pub fn workers_needed(&self, span: Seconds, concurrency: u32) -> f64 {
        let early = self.messages.iter().take_while(|message| message.at <= span);
        early.map(|message| message.work).sum::<Seconds>() / span.max(TICK) / f64::from(concurrency)
    }

    /// The share of messages whose service time alone is over the limit.
    pub fn share_over_limit(&self, sla: Sla) -> f64 {
        let over = self.messages.iter().filter(|message| message.work > sla.limit()).count();
        over as f64 / self.messages.len().max(1) as f64
    }
}
