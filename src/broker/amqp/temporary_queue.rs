//! The queues that queuepace declares for its own use.

use lapin::{
    Channel,
    options::QueueDeclareOptions,
    types::{AMQPValue, FieldTable},
};

/// Declares an exclusive queue, which the broker deletes when this connection closes or the
/// queue's last consumer is cancelled. `limits` are queue arguments such as `x-max-length`.
pub async fn declare_temporary_queue(
    channel: &Channel,
    name: &str,
    limits: &[(&str, i32)],
) -> lapin::Result<()> {
    let options = QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
    let mut arguments = FieldTable::default();
    for &(key, value) in limits {
        arguments.insert(key.into(), AMQPValue::LongInt(value));
    }
    // Whatever the vhost's policies say, this queue must not reject a user's message when full.
    for (key, value) in [("x-overflow", "drop-head"), ("x-queue-type", "classic")] {
        arguments.insert(key.into(), AMQPValue::LongString(value.into()));
    }
    channel.queue_declare(name.into(), options, arguments).await?;
    Ok(())
}
