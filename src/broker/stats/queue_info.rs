//! The management API's description of a queue and its consumers.

use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

use super::message_stats::MessageStats;
use crate::{
    broker::names::{DEAD_LETTER_QUEUE_SUFFIX, delay_queue_name},
    model::{QueueReading, QueueStats},
};

#[derive(Deserialize)]
pub struct QueueInfo {
    pub name: String,
    #[serde(rename = "type")]
    queue_type: Option<String>,
    state: Option<String>,
    /// The cluster epoch in which the counters were read. It is not part of the response.
    #[serde(skip)]
    pub(super) epoch: u32,
    #[serde(default, deserialize_with = "default_if_invalid")]
    pub(super) auto_delete: bool,
    #[serde(default, deserialize_with = "default_if_invalid")]
    pub exclusive: bool,
    #[serde(default)]
    arguments: Value,
    #[serde(default)]
    effective_policy_definition: Value,
    #[serde(default, deserialize_with = "default_if_invalid")]
    pub(super) consumers: Option<u32>,
    #[serde(default, deserialize_with = "default_if_invalid")]
    messages_ready: Option<u64>,
    #[serde(default, deserialize_with = "default_if_invalid")]
    messages_unacknowledged: Option<u64>,
    /// A number, or else null or an empty string.
    #[serde(default)]
    head_message_timestamp: Value,
    #[serde(default, deserialize_with = "default_if_invalid")]
    message_stats: Option<MessageStats>,
    #[serde(default, deserialize_with = "default_if_invalid")]
    pub(super) consumer_details: Vec<ConsumerDetails>,
}

#[derive(Deserialize)]
pub(super) struct ConsumerDetails {
    /// An object, or an empty list if the channel is too new to have statistics.
    #[serde(default)]
    pub channel_details: Value,
    /// Zero means unlimited.
    prefetch_count: Option<u32>,
    ack_required: Option<bool>,
    #[serde(default)]
    queue: Value,
}

impl QueueInfo {
    pub fn is_stream(&self) -> bool {
        self.queue_type.as_deref() == Some("stream")
    }

    /// Whether the queue's node is down, or the queue is a quorum queue without a leader.
    pub fn is_down(&self) -> bool {
        matches!(
            self.state.as_deref(),
            Some("down" | "minority" | "noproc" | "crashed" | "stopped")
        )
    }

    /// Whether the queue has a TTL (`x-expires`) and no consumers, so that the broker deletes it
    /// unless it is used. It is false if this API gives no depth to use in place of a declare.
    pub fn is_expiring(&self) -> bool {
        let has_ttl = !self.arguments["x-expires"].is_null()
            || !self.effective_policy_definition["expires"].is_null();
        has_ttl && self.depth().is_some_and(|depth| depth.consumers == 0)
    }

    /// The numbers of ready messages and of consumers, which are several seconds old.
    pub(super) fn depth(&self) -> Option<QueueReading> {
        if self.is_down() {
            return None;
        }
        Some(QueueReading {
            ready: self.messages_ready?,
            consumers: self.consumers?,
            ..QueueReading::default()
        })
    }

    /// The name of the delay queue, if this is a Dramatiq queue. Those are recognized by their
    /// dead-letter routing key.
    pub(super) fn dramatiq_delay_queue(&self) -> Option<String> {
        let routing_key = self.arguments["x-dead-letter-routing-key"].as_str()?;
        let is_dramatiq = routing_key.strip_suffix(DEAD_LETTER_QUEUE_SUFFIX)? == self.name;
        is_dramatiq.then(|| delay_queue_name(&self.name))
    }

    pub(super) fn stats(&self) -> QueueStats {
        let consumers = &self.consumer_details;
        let auto_ack = if consumers.is_empty() {
            self.message_stats.is_some_and(MessageStats::is_mostly_auto_ack)
        } else {
            consumers.iter().any(ConsumerDetails::is_auto_ack)
        };
        QueueStats {
            counters: self.message_stats.and_then(MessageStats::counters),
            unacked: self.messages_unacknowledged,
            head_timestamp: self.head_message_timestamp.as_u64(),
            auto_delete: self.auto_delete,
            single_active: self.arguments["x-single-active-consumer"] == true,
            prefetch: consumers.iter().filter_map(ConsumerDetails::prefetch_limit).max(),
            auto_ack,
            basic_gets: self.message_stats.and_then(MessageStats::basic_get_count),
            epoch: self.epoch,
        }
    }
}

impl ConsumerDetails {
    pub fn queue_name(&self) -> Option<&str> {
        self.queue["name"].as_str()
    }

    pub fn is_auto_ack(&self) -> bool {
        self.ack_required == Some(false)
    }

    fn prefetch_limit(&self) -> Option<u32> {
        self.prefetch_count.map(|count| if count == 0 { u32::MAX } else { count })
    }
}

/// The API writes an unknown value as `null`, `""` or `[]`, whatever the type of the field.
pub(super) fn default_if_invalid<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
    field: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(Value::deserialize(field)?).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_without_a_value_is_unknown_and_spoils_no_other() {
        let text = r#"{"name": "q", "exclusive": null, "consumers": "", "message_stats": [],
                       "messages_ready": 1, "messages_unacknowledged": 2}"#;
        let queue: QueueInfo = serde_json::from_str(text).unwrap();
        assert_eq!((queue.exclusive, queue.depth()), (false, None));
        assert_eq!(queue.stats(), QueueStats { unacked: Some(2), ..QueueStats::default() });
    }
}
