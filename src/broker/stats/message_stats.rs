//! A queue's delivery counters, as RabbitMQ reports them.

use serde::Deserialize;

use crate::model::Counters;

/// The fields have the names of the management API's `message_stats` object.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct MessageStats {
    /// Messages delivered to consumers that acknowledge them.
    pub deliver: Option<u64>,
    /// Messages delivered to consumers in automatic acknowledgement mode.
    pub deliver_no_ack: Option<u64>,
    /// Messages fetched with `basic.get`, to be acknowledged.
    pub get: Option<u64>,
    /// Messages fetched with `basic.get` in automatic acknowledgement mode.
    pub get_no_ack: Option<u64>,
    /// `basic.get` requests that found the queue empty.
    pub get_empty: Option<u64>,
    pub redeliver: Option<u64>,
    pub ack: Option<u64>,
}

impl MessageStats {
    /// Whether most messages went to consumers in automatic acknowledgement mode.
    pub fn is_mostly_auto_ack(self) -> bool {
        self.deliver_no_ack.unwrap_or(0) > self.deliver.unwrap_or(0)
    }

    pub fn basic_get_count(self) -> Option<u64> {
        sum_known([self.get, self.get_no_ack, self.get_empty])
    }

    /// Returns `None` before the queue's first delivery, at which RabbitMQ creates all the
    /// counters. The result is marked as delayed, not as `live`.
    pub fn counters(self) -> Option<Counters> {
        let acked = self.ack?;
        let auto_acked = sum_known([self.deliver_no_ack, self.get_no_ack]).unwrap_or(0);
        let all_deliveries =
            sum_known([self.deliver, self.get]).unwrap_or(0).saturating_add(auto_acked);
        let redelivered = self.redeliver.unwrap_or(0);
        Some(Counters {
            delivered: all_deliveries.saturating_sub(redelivered),
            finished: acked.saturating_add(auto_acked),
            redelivered,
            live: false,
        })
    }

    /// Adds the counters of another node.
    pub fn plus(self, other: Self) -> Self {
        Self {
            deliver: sum_known([self.deliver, other.deliver]),
            deliver_no_ack: sum_known([self.deliver_no_ack, other.deliver_no_ack]),
            get: sum_known([self.get, other.get]),
            get_no_ack: sum_known([self.get_no_ack, other.get_no_ack]),
            get_empty: sum_known([self.get_empty, other.get_empty]),
            redeliver: sum_known([self.redeliver, other.redeliver]),
            ack: sum_known([self.ack, other.ack]),
        }
    }
}

/// The sum of the known counts, or `None` if all are unknown.
fn sum_known(counts: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    counts.into_iter().flatten().reduce(u64::saturating_add)
}
