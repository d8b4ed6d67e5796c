//! The metrics that a rule can use.

use std::{fmt, sync::Arc};

use super::{Metrics, ResourceUsage, Sample, Unit};

#[derive(Clone, Debug, PartialEq)]
pub enum Metric {
    /// A metric of the rule's own pool.
    Own(Builtin),
    /// A metric of the pool with this name.
    Pool(Arc<str>, Builtin),
    /// A metric of the queue with this name.
    Queue(Arc<str>, Builtin),
    /// A metric that the settings define under `[metrics]`.
    Custom(Arc<str>, Unit),
}

/// A metric that queuepace measures itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Builtin {
    Backlog,
    BacklogPerWorker,
    Ready,
    InFlight,
    /// At this percentile.
    CriticalTime(f64),
    OldestAge,
    ServiceTime,
    ArrivalRate,
    CompletionRate,
    Utilization,
    Workers,
    Usage(Resource),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Cpu,
    Memory,
    NetworkIn,
    NetworkOut,
    DiskRead,
    DiskWrite,
}

impl Metric {
    pub fn unit(&self) -> Unit {
        match self {
            Self::Own(builtin) | Self::Pool(_, builtin) | Self::Queue(_, builtin) => builtin.unit(),
            Self::Custom(_, unit) => *unit,
        }
    }

    /// The pool and the resource, if this metric is the resource usage of a pool's workers.
    pub fn usage<'a>(&'a self, own_pool: &'a str) -> Option<(&'a str, Resource)> {
        match self {
            Self::Own(Builtin::Usage(resource)) => Some((own_pool, *resource)),
            Self::Pool(pool, Builtin::Usage(resource)) => Some((pool, *resource)),
            _ => None,
        }
    }

    /// Whether this is the resource usage of the pool's own workers, which is unknown without any.
    pub fn is_own_usage(&self) -> bool {
        matches!(self, Self::Own(Builtin::Usage(_)))
    }
}

impl Builtin {
    const PERCENTILE_PREFIX: &str = "critical_time_p";
    pub const NAMED: [(&str, Self); 17] = [
        ("backlog", Self::Backlog),
        ("backlog_per_worker", Self::BacklogPerWorker),
        ("ready", Self::Ready),
        ("in_flight", Self::InFlight),
        ("critical_time_p95", Self::CriticalTime(95.0)),
        ("oldest_age", Self::OldestAge),
        ("service_time", Self::ServiceTime),
        ("arrival_rate", Self::ArrivalRate),
        ("completion_rate", Self::CompletionRate),
        ("utilization", Self::Utilization),
        ("workers", Self::Workers),
        ("cpu", Self::Usage(Resource::Cpu)),
        ("memory", Self::Usage(Resource::Memory)),
        ("network_in", Self::Usage(Resource::NetworkIn)),
        ("network_out", Self::Usage(Resource::NetworkOut)),
        ("disk_read", Self::Usage(Resource::DiskRead)),
        ("disk_write", Self::Usage(Resource::DiskWrite)),
    ];

    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        match name.strip_prefix(Self::PERCENTILE_PREFIX) {
            Some(number) => {
                number.parse().ok().filter(|p| *p > 0.0 && *p < 100.0).map(Self::CriticalTime)
            }
            None => Self::NAMED.iter().find(|(known, _)| *known == name).map(|(_, it)| *it),
        }
    }

    fn unit(self) -> Unit {
        match self {
            Self::Backlog | Self::BacklogPerWorker | Self::Ready | Self::InFlight => Unit::Number,
            Self::Workers => Unit::Number,
            Self::CriticalTime(_) | Self::OldestAge | Self::ServiceTime => Unit::Seconds,
            Self::ArrivalRate | Self::CompletionRate => Unit::PerSecond,
            Self::Utilization | Self::Usage(Resource::Cpu | Resource::Memory) => Unit::Percent,
            Self::Usage(_) => Unit::BytesPerSecond,
        }
    }

    /// The present value in a pool with these `metrics`, whose workers have this `usage`.
    pub fn sample<'a>(self, metrics: Option<&'a Metrics>, usage: &[ResourceUsage]) -> Sample<'a> {
        let value = match (self, metrics) {
            (Self::Usage(resource), _) => {
                return Sample::of(usage.iter().filter_map(|usage| resource.of(usage)));
            }
            (_, None) => None,
            (Self::CriticalTime(_), Some(metrics)) => return Sample::Times(metrics),
            (Self::Backlog, Some(metrics)) => Some(metrics.backlog() as f64),
            (Self::BacklogPerWorker, Some(metrics)) => {
                Some(metrics.backlog() as f64 / metrics.total_workers().max(1.0))
            }
            (Self::Ready, Some(metrics)) => Some(metrics.ready as f64),
            (Self::InFlight, Some(metrics)) => metrics.in_flight,
            (Self::OldestAge, Some(metrics)) => metrics.oldest_age,
            (Self::ServiceTime, Some(metrics)) => metrics.service.map(|service| service.mean),
            (Self::ArrivalRate, Some(metrics)) => metrics.arrival_rate,
            (Self::CompletionRate, Some(metrics)) => metrics.completion_rate,
            (Self::Workers, Some(metrics)) => Some(metrics.total_workers()),
            // A pool without workers is fully utilized as soon as one message waits.
            (Self::Utilization, Some(metrics)) if metrics.total_workers() == 0.0 => {
                Some(if metrics.ready > 0 { 100.0 } else { 0.0 })
            }
            (Self::Utilization, Some(metrics)) => {
                metrics.busy.map(|busy| 100.0 * busy / metrics.total_workers())
            }
        };
        Sample::of(value)
    }
}

impl Resource {
    fn of(self, usage: &ResourceUsage) -> Option<f64> {
        match self {
            Self::Cpu => usage.cpu,
            Self::Memory => usage.memory,
            Self::NetworkIn => usage.network_in,
            Self::NetworkOut => usage.network_out,
            Self::DiskRead => usage.disk_read,
            Self::DiskWrite => usage.disk_write,
        }
    }
}

impl fmt::Display for Builtin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Self::CriticalTime(percentile) = self {
            return write!(f, "{}{percentile}", Self::PERCENTILE_PREFIX);
        }
        f.write_str(Self::NAMED.iter().find(|(_, it)| it == self).map_or("", |(name, _)| name))
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Own(builtin) => builtin.fmt(f),
            Self::Pool(pool, builtin) => write!(f, "pools.{pool}.{builtin}"),
            Self::Queue(queue, builtin) => write!(f, "queues.{queue}.{builtin}"),
            Self::Custom(name, _) => f.write_str(name),
        }
    }
}
