//! Flags, the file and container labels become the same checked settings.
//!
//! Each of the three is first converted to a TOML table with the keys of the file. From there they
//! share one path: the table is deserialized into the `*Keys` types, whose `check` methods validate
//! them and apply the defaults.

mod alerts;
mod broker;
mod custom;
mod deployed;
mod file;
mod flags;
mod http;
mod labels;
mod offline;
mod policy;
mod pool;
mod problem;
mod rules;
mod schedule;
mod settings;
mod signal;
mod steps;
mod substitute;
mod tls;
mod values;
mod workers;

pub use alerts::{Webhook, WebhookFormat};
pub use broker::{AmqpNode, AmqpSettings, BrokerName, BrokerSettings, Endpoint};
pub use custom::{CustomMetric, CustomMetrics, MetricScope, MetricSource, Query};
pub use deployed::{ServiceRef, Workload, WorkloadKind};
pub use file::File;
pub use flags::{BrokerFlags, Flags};
pub use http::Http;
pub use labels::{LABEL_PREFIX, pool_from_labels};
pub use policy::{Headroom, Policy, Profile, ScaleInWhen};
pub use pool::PoolSettings;
pub use problem::Invalid;
pub use rules::{Rule, Steps, Track};
pub use schedule::{Date, Recurrence, Schedule, local_to_utc};
pub use settings::{Settings, schema};
pub use signal::Signal;
pub use substitute::secret_from_flag;
pub use values::Secret;
pub use workers::{ImageSettings, Target, WorkerSize};

#[cfg(test)]
mod tests;
