use std::{path::Path, time::Duration};

use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    problem::{Problem, Within},
    values::{Strings, Text},
    workers::{ComposeKeys, DockerKeys, Target},
};
use crate::model::Sla;

/// The longest name that AMQP can carry, in bytes.
const LONGEST_QUEUE_NAME: usize = 255;
const MOST_WORKERS: u32 = 100_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub name: String,
    pub queues: Vec<String>,
    pub policy: Policy,
    pub target: Target,
    pub drain_timeout: Duration,
    pub start_timeout: Duration,
    pub cost_per_hour: Option<f64>,
}

/// What decides a pool's count.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub sla: Option<Sla>,
    /// The share of the SLA's limit that is kept in hand, from 0 up to 0.9.
    pub headroom: f64,
    pub min: u32,
    pub max: u32,
    pub default: u32,
}

/// The competing workers of one queue, or of several.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PoolKeys {
    /// The queue, or a list of them. Default: the pool's name.
    queue: Option<Strings>,
    /// Such as "p95 < 5s": 95% of messages are finished within 5 s of being sent.
    sla: Option<Text<Sla>>,
    /// Such as "30%": aims this far under the SLA's limit, and pays for it. Default: 0%.
    headroom: Option<Text<Headroom>>,
    /// Default: 0 for an image, 1 for a service.
    min: Option<Text<u32>>,
    /// Default: 10.
    max: Option<Text<u32>>,
    /// At least this many workers while metrics are missing. Default: `min`.
    default: Option<Text<u32>>,
    /// How long a worker may take to finish after its stop signal. Default: 30m.
    drain_timeout: Option<Text<Duration>>,
    /// How long a new worker may take to get to work before it is replaced. Default: 2m.
    start_timeout: Option<Text<Duration>>,
    /// The price of one worker for an hour, for reports.
    cost_per_hour: Option<Text<f64>>,
    docker: Option<DockerKeys>,
    compose: Option<ComposeKeys>,
}

struct Headroom(f64);

impl super::values::Parse for Headroom {
    fn parse(text: &str) -> Result<Self, String> {
        let percent = text.trim().strip_suffix('%').and_then(|number| f64::parse(number).ok());
        (percent.filter(|percent| *percent <= 90.0).map(|percent| Self(percent / 100.0)))
            .ok_or_else(|| format!("`{text}` is not a share from \"0%\" to \"90%\""))
    }
}

impl PoolKeys {
    pub fn check(self, name: &str, folder: &Path) -> Result<Pool, Problem> {
        let target = match (self.docker, self.compose) {
            (Some(docker), None) => Target::Image(docker.check(folder).within("docker")?),
            (None, Some(compose)) => Target::Compose { service: compose.service },
            _ => {
                return Err(Problem::new(
                    "a pool needs one kind of worker: either docker = { image = \"NAME\" } \
                     or compose = { service = \"NAME\" }",
                ));
            }
        };
        let queues = Strings::list(self.queue.or(Some(Strings::One(name.into()))));
        if queues.is_empty() || queues.iter().any(|q| q.is_empty() || q.len() > LONGEST_QUEUE_NAME)
        {
            let remedy =
                format!("name at least one queue, in 1 to {LONGEST_QUEUE_NAME} bytes each");
            return Err(Problem::at("queue", remedy));
        }
        let max = self.max.map_or(10, |max| max.0);
        let usual_min = if matches!(target, Target::Image(_)) { 0 } else { max.min(1) };
        let min = self.min.map_or(usual_min, |min| min.0);
        let policy = Policy {
            sla: self.sla.map(|sla| sla.0),
            headroom: self.headroom.map_or(0.0, |Text(share)| share.0),
            min,
            max,
            default: self.default.map_or(min, |count| count.0),
        };
        policy.check()?;
        let timeout = |given: Option<Text<Duration>>, minutes| {
            given.map_or(Duration::from_mins(minutes), |timeout| timeout.0)
        };
        Ok(Pool {
            name: name.into(),
            queues: queues.into_iter().unique().collect(),
            policy,
            target,
            drain_timeout: timeout(self.drain_timeout, 30),
            start_timeout: timeout(self.start_timeout, 2),
            cost_per_hour: self.cost_per_hour.map(|cost| cost.0),
        })
    }
}

impl Policy {
    fn check(&self) -> Result<(), Problem> {
        let max = self.max;
        if max > MOST_WORKERS {
            return Err(Problem::at("max", format!("{max} is too many: at most {MOST_WORKERS}")));
        }
        for (key, count) in [("min", self.min), ("default", self.default)] {
            if count > max {
                let remedy = format!("{key} ({count}) is above max ({max}): lower it or raise max");
                return Err(Problem::at(key, remedy));
            }
        }
        if self.sla.is_none() {
            return Err(Problem::new(
                "the pool has no policy: give it an sla, such as \"p95 < 5s\"",
            ));
        }
        Ok(())
    }
}

impl Pool {
    /// Why this pool cannot run beside `other`, if so.
    pub fn clash_with(&self, other: &Pool) -> Option<String> {
        match &self.target {
            _ if self.name == other.name => {
                Some(format!("there is a pool named `{}` already: rename one", self.name))
            }
            Target::Compose { service } if self.target == other.target => Some(format!(
                "pool `{}` scales the service `{service}` already: give one pool all its queues",
                other.name
            )),
            _ => None,
        }
    }
}
