//! The AMQP operations that queue readings, timing reports and coordination have in common.

mod connect;
mod error_reply;
mod temporary_queue;

pub use connect::{AmqpConnection, REQUEST_TIMEOUT, TLS_SETTING_NAMES, connect};
pub use error_reply::{ACCESS_REFUSED, ErrorReply, NOT_FOUND, RESOURCE_LOCKED, reply_code};
pub use temporary_queue::declare_temporary_queue;
