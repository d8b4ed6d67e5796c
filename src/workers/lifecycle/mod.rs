//! The state of each running worker, on every engine. A pool's capacity is its consumers, and not
//! its containers.
//!
//! ```text
//!            ┌─► StartTimedOut ─┐
//! Booting ───┴──────────────────┴─► Consuming ◄─► Disconnected
//!
//! any of those ── stop signal ─► Draining ◄─► Unsubscribed
//!                                    └─► IgnoringSignal ─┘
//! ```
//!
//! [`ConsumerMatcher`] moves each [`TrackedWorker`] by what the broker shows. It does no I/O and
//! reads no clock. [`ConsumerFeed`] fetches the broker's list of consumers for it.

mod feed;
mod matcher;
#[cfg(test)]
mod tests;
mod worker;

pub use feed::ConsumerFeed;
pub use matcher::{CONSUMER_LIST_LAG, ConsumerMatcher, READING_AGE, WAITING_LIST_INTERVAL};
pub use worker::{Lifecycle, TrackedWorker, any_start_is_stuck};
