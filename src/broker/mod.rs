//! The RabbitMQ client: one connection and one poller for all pools on a vhost. It never consumes,
//! holds or requeues a user's message.
//!
//! [`Broker`] has two separate jobs, each behind a trait:
//!
//! - [`QueueSource`] sends the daemon a `BrokerSnapshot` after every poll. `readings` builds it
//!   from each queue's depth (AMQP passive declares), the queue statistics of the HTTP APIs
//!   (`stats`) and the timing reports of finished messages (`timing`).
//! - [`Coordination`] is the leader lock and the messages between instances (`coordination`).

mod amqp;
mod client;
mod coordination;
mod names;
mod readings;
mod stats;
mod timing;
mod traits;
mod watch_set;

pub use client::Broker;
pub use coordination::LockOutcome;
pub use traits::{Coordination, QueueSource};
pub use watch_set::{QueueSelector, WatchSet};
