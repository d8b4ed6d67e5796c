//! What a rule can look at.

use std::{fmt, sync::Arc};

use super::{Metrics, ResourceUsage, Sample, Unit};

#[derive(Clone, Debug, PartialEq)]
pub enum Metric {
    /// Of the rule's own pool.
    Own(Builtin),
    Pool(Arc<str>, Builtin),
    Queue(Arc<str>, Builtin),
    Custom(Arc<str>, Unit),
}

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

    /// The pool and the resource, if it is about what workers use of their host.
    pub fn usage<'a>(&'a self, own_pool: &'a str) -> Option<(&'a str, Resource)> {
        match self {
            Self::Own(Builtin::Usage(resource)) => Some((own_pool, *resource)),
            Self::Pool(pool, Builtin::Usage(resource)) => Some((pool, *resource)),
            _ => None,
        }
    }

    /// Whether it exists only while the pool has a worker.
    pub fn is_own_usage(&self) -> bool {
        matches!(self, Self::Own(Builtin::Usage(_)))
    }
}

impl Builtin {
    const PERCENTILE: &str = "critical_time_p";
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
        match name.strip_prefix(Self::PERCENTILE) {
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

    /// Its present value in a pool with these metrics, whose workers use this much.
    pub fn sample<'a>(self, metrics: Option<&'a Metrics>, usage: &[ResourceUsage]) -> Sample<'a> {
        let value = match (self, metrics) {
            (Self::Usage(resource), _) => {
                return Sample::of(usage.iter().filter_map(|usage| resource.of(usage)));
            }
            (_, None) => None,
            (Self::CriticalTime(_), Some(metrics)) => return Sample::Times(metrics),
            (Self::Backlog, Some(m)) => Some(m.backlog() as f64),
            (Self::BacklogPerWorker, Some(m)) => {
                Some(m.backlog() as f64 / m.total_workers().max(1.0))
            }
            (Self::Ready, Some(m)) => Some(m.ready as f64),
            (Self::InFlight, Some(m)) => m.in_flight,
            (Self::OldestAge, Some(m)) => m.oldest_age,
            (Self::ServiceTime, Some(m)) => m.service.map(|service| service.mean),
            (Self::ArrivalRate, Some(m)) => m.arrival_rate,
            (Self::CompletionRate, Some(m)) => m.completion_rate,
            (Self::Workers, Some(m)) => Some(m.total_workers()),
            // With no worker, a message that waits is all the load that the pool can take.
            (Self::Utilization, Some(m)) if m.total_workers() == 0.0 => {
                Some(if m.ready > 0 { 100.0 } else { 0.0 })
            }
            (Self::Utilization, Some(m)) => m.busy.map(|busy| 100.0 * busy / m.total_workers()),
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
            return write!(f, "{}{percentile}", Self::PERCENTILE);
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
