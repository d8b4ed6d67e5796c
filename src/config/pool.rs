use std::{path::Path, time::Duration};

use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    broker::{BrokerName, MAX_AMQP_NAME_BYTES},
    custom::{CustomMetrics, MetricScope},
    deployed::{KubernetesKeys, SwarmKeys},
    policy::{CommonProfileKeys, Headroom, Policy, ProfileKeys, ScaleInWhen},
    problem::{Problem, Within},
    rules::{StepsKeys, TrackKeys},
    values::{Strings, Text},
    workers::{ComposeKeys, DockerKeys, Target},
};
use crate::model::{Metric, Sla, TimingSource};

const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_mins(30);
const DEFAULT_START_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Clone, Debug, PartialEq)]
pub struct PoolSettings {
    pub name: String,
    pub broker: BrokerName,
    /// Names, and patterns with `*`.
    pub queues: Vec<String>,
    /// The pool's source of timing reports, in addition to those that workers publish.
    pub timing_source: Option<TimingSource>,
    pub policy: Policy,
    /// The custom metrics that its rules use.
    pub custom_metrics: CustomMetrics,
    /// Under the shared limit, a pool with a higher priority gets its workers first.
    pub priority: i32,
    pub target: Target,
    pub drain_timeout: Duration,
    pub start_timeout: Duration,
    pub cost_per_hour: Option<f64>,
}

/// The competing workers of one queue, or of several.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PoolKeys {
    /// The queue, or a list of them; `*` matches any text. Default: the pool's name.
    queue: Option<Strings>,
    /// The NAME of the [brokers.NAME] that has its queues. Default: [broker].
    broker: Option<String>,
    /// The exchange that NServiceBus or Rebus sends audit copies to, for the exact critical time.
    audit_exchange: Option<String>,
    /// The routing key of those copies, which is the audit queue's name. Default: audit.
    audit_key: Option<String>,
    /// Takes the exact critical time from Celery's events. Default: false.
    celery_events: Option<Text<bool>>,
    /// Such as "p95 < 5s": 95% of messages are finished within 5 s of being sent.
    sla: Option<Text<Option<Sla>>>,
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
    /// Under limits.max_workers, a pool with a higher number is served first. Default: 0.
    priority: Option<Text<i32>>,
    /// Rules take a worker for warming until it has been at work this long. Default: 10s.
    warmup: Option<Text<Duration>>,
    /// Whether "all" rules that can scale in must ask for it, or "any" one. Default: all.
    scale_in_when: Option<Text<ScaleInWhen>>,
    #[serde(default)]
    track: Vec<TrackKeys>,
    #[serde(default)]
    step: Vec<StepsKeys>,
    /// The first that matches is in force.
    #[serde(default)]
    profile: Vec<ProfileKeys>,
    docker: Option<DockerKeys>,
    compose: Option<ComposeKeys>,
    swarm: Option<SwarmKeys>,
    kubernetes: Option<KubernetesKeys>,
}

impl PoolKeys {
    pub fn check(
        self,
        name: &str,
        folder: &Path,
        scope: MetricScope,
    ) -> Result<PoolSettings, Problem> {
        let target = match (self.docker, self.compose, self.swarm, self.kubernetes) {
            (Some(docker), None, None, None) => {
                Target::Image(docker.check(folder).within("docker")?)
            }
            (None, Some(compose), None, None) => Target::Compose { service: compose.service },
            (None, None, Some(swarm), None) => swarm.check().within("swarm")?,
            (None, None, None, Some(kubernetes)) => kubernetes.check().within("kubernetes")?,
            _ => {
                return Err(Problem::new(
                    "a pool needs one kind of worker: docker = { image = \"NAME\" }, \
                     compose = { service = \"NAME\" }, swarm = { service = \"NAME\" } \
                     or kubernetes = { deployment = \"NAME\" }",
                ));
            }
        };
        let queues = Strings::list(self.queue.or(Some(Strings::One(name.into()))));
        if queues.is_empty() || queues.iter().any(|q| q.is_empty() || q.len() > MAX_AMQP_NAME_BYTES)
        {
            let remedy =
                format!("name at least one queue, in 1 to {MAX_AMQP_NAME_BYTES} bytes each");
            return Err(Problem::at("queue", remedy));
        }
        let celery = self.celery_events.is_some_and(|on| on.0);
        let timing_source = timing_source(self.audit_exchange, self.audit_key, celery)?;
        let Self { sla, headroom, min, max, default, scale_in_when, track, step, .. } = self;
        let common_keys =
            CommonProfileKeys { sla, headroom, min, max, default, scale_in_when, track, step };
        let default_min = if matches!(target, Target::Image(_)) { 0 } else { 1 };
        let warmup = self.warmup.map(|warmup| warmup.0);
        let policy = Policy::check(common_keys, self.profile, warmup, default_min, scope)?;
        let used = policy.metrics().filter_map(|metric| match metric {
            Metric::Custom(name, _) => scope.custom_metrics.get_key_value(&**name),
            _ => None,
        });
        let custom_metrics = used.map(|(name, custom)| (name.clone(), custom.clone())).collect();

        Ok(PoolSettings {
            name: name.into(),
            broker: self.broker,
            queues: queues.into_iter().unique().collect(),
            timing_source,
            policy,
            custom_metrics,
            priority: self.priority.map_or(0, |priority| priority.0),
            target,
            drain_timeout: self.drain_timeout.map_or(DEFAULT_DRAIN_TIMEOUT, |given| given.0),
            start_timeout: self.start_timeout.map_or(DEFAULT_START_TIMEOUT, |given| given.0),
            cost_per_hour: self.cost_per_hour.map(|cost| cost.0),
        })
    }
}

fn timing_source(
    exchange: Option<String>,
    key: Option<String>,
    celery: bool,
) -> Result<Option<TimingSource>, Problem> {
    for (name, given) in [("audit_exchange", &exchange), ("audit_key", &key)] {
        if given.as_ref().is_some_and(|it| it.is_empty() || it.len() > MAX_AMQP_NAME_BYTES) {
            return Err(Problem::at(
                name,
                format!("give a name of 1 to {MAX_AMQP_NAME_BYTES} bytes"),
            ));
        }
    }
    match (exchange, key) {
        (Some(_), _) if celery => {
            Err(Problem::at("celery_events", "a pool has audit copies or events: leave one out"))
        }
        (Some(exchange), key) => {
            Ok(Some(TimingSource::Audit { exchange, key: key.unwrap_or("audit".into()) }))
        }
        (None, Some(_)) => {
            Err(Problem::at("audit_key", "set audit_exchange too, or leave this out"))
        }
        (None, None) => Ok(celery.then_some(TimingSource::Celery)),
    }
}

impl PoolSettings {
    pub fn has_same_queues(&self, other: &Self) -> bool {
        self.broker == other.broker && self.queues == other.queues
    }

    /// The queues that its rules name.
    pub fn rule_queues(&self) -> impl Iterator<Item = String> {
        self.policy.metrics().filter_map(|metric| match metric {
            Metric::Queue(queue, _) => Some(queue.to_string()),
            _ => None,
        })
    }

    /// Describes the conflict, if this pool cannot run together with `other`.
    pub fn conflict_with(&self, other: &PoolSettings) -> Option<String> {
        if self.name == other.name {
            return Some(format!("there is a pool named `{}` already: rename one", self.name));
        }
        if let Some(service) = self.target.service_ref()
            && self.target == other.target
        {
            return Some(format!(
                "pool `{}` scales the {service} already: give one pool all its queues",
                other.name
            ));
        }
        for (name, metric) in &self.custom_metrics {
            if other.custom_metrics.get(name).is_some_and(|other_metric| other_metric != metric) {
                return Some(format!(
                    "pool `{}` has another metric named `{name}`: rename one",
                    other.name
                ));
            }
        }
        None
    }
}
