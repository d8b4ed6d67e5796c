//! Queue statistics from the broker's two HTTP APIs, both of which are optional.
//!
//! The management API describes the queues and their consumers, but its counters are several
//! seconds old. The Prometheus plugin has current counters. `poller` polls both APIs and stores
//! their responses in a [`StatsCache`], which merges them for each queue.

mod cache;
mod cluster;
mod http_api;
mod management;
mod message_stats;
mod poller;
mod prometheus;
mod queue_info;

pub use cache::{PatternListing, StatsCache};
pub use management::ManagementApi;
pub use poller::StatsPoller;
pub use queue_info::QueueInfo;
