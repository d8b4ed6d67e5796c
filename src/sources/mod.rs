//! Metrics from elsewhere: Prometheus queries and pushed values. A metric whose source fails is
//! missing, with a cause, and never zero.

mod custom;
mod feed;
mod prometheus;
mod push;

pub use custom::CustomFeeds;
pub use feed::Feed;
pub use prometheus::Prometheus;
pub use push::{Push, PushError};
