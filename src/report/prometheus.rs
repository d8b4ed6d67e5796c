//! The snapshot in Prometheus's text format. What is unknown has no sample.

use std::fmt::Write;

use crate::model::{Alert, PoolStatus, Role, Status, WorkerCounts, variant_name};

/// A sample's labels besides `project` and `pool`, and its value.
type Samples = Vec<(String, Option<f64>)>;
/// A name without its prefix, its help, and its samples for a pool.
type Family = (&'static str, &'static str, fn(&PoolStatus) -> Samples);

const OF_POOLS: [Family; 21] = [
    ("workers", "Workers by state, in units of capacity.", |pool| {
        let WorkerCounts { running, starting, draining } = pool.workers;
        let states = [("running", running), ("starting", starting), ("draining", draining)];
        states.map(|(state, count)| (label("state", state), count.map(f64::from))).into()
    }),
    ("desired_workers", "The count that was decided.", |pool| one(pool.desired)),
    ("min_workers", "The minimum in force.", |pool| one(Some(pool.min))),
    ("max_workers", "The maximum in force.", |pool| one(Some(pool.max))),
    ("backlog_messages", "Ready and unacked messages.", |pool| one(pool.backlog.map(|n| n as f64))),
    ("ready_messages", "Messages that no worker holds.", |pool| one(pool.ready.map(|n| n as f64))),
    ("critical_time_seconds", "From send to finish, over the last five minutes.", |pool| {
        let times = &pool.critical_time;
        let all = [("50", times.p50), ("95", times.p95), ("99", times.p99), ("sla", times.at_sla)];
        all.map(|(percentile, time)| (label("percentile", percentile), time)).into()
    }),
    ("sla_limit_seconds", "The limit of the SLA in force.", |pool| one(pool.sla_limit)),
    ("sla_target_ratio", "The share of messages that must be within the limit.", |pool| {
        one(pool.sla_percentile.map(|percentile| percentile / 100.0))
    }),
    (
        "oldest_age_seconds",
        "The age of the oldest unfinished message.",
        |pool| one(pool.oldest_age),
    ),
    ("service_time_seconds", "A message's mean time in a worker.", |pool| one(pool.service_time)),
    ("startup_time_seconds", "How long a worker takes to start.", |pool| one(pool.startup_time)),
    ("arrived_messages_total", "Messages that arrived.", |pool| one(Some(pool.totals.arrived))),
    ("finished_messages_total", "Messages finished under an SLA.", |pool| {
        one(Some(pool.totals.finished))
    }),
    ("late_messages_total", "Messages finished after the SLA's limit.", |pool| {
        one(Some(pool.totals.late))
    }),
    ("worker_seconds_total", "Time that workers have been up.", |pool| {
        one(Some(pool.totals.worker_seconds))
    }),
    ("scalings_total", "Changes of the desired count.", |pool| {
        let all = [("out", pool.totals.scaled_out), ("in", pool.totals.scaled_in)];
        all.map(|(direction, count)| (label("direction", direction), Some(count.into()))).into()
    }),
    ("paused", "Whether an operator has paused the pool.", |pool| {
        one(Some(pool.hold.is_some_and(|hold| hold.workers.is_none())))
    }),
    ("overridden", "Whether an operator has set the count.", |pool| {
        one(Some(pool.hold.is_some_and(|hold| hold.workers.is_some())))
    }),
    ("warnings", "Warnings in force.", |pool| one(Some(pool.warnings.len() as f64))),
    ("alert", "Whether an alert is on.", |pool| {
        let is_on = |alert| Some(pool.alerts.contains(&alert).into());
        Alert::ALL.map(|alert| (label("alert", &variant_name(alert)), is_on(alert))).into()
    }),
];

pub fn text(status: &Status) -> String {
    let (mut text, project) = (String::new(), escape(&status.project));
    let mut family = |name: &str, help: &str, samples: Samples| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(text, "# HELP queuepace_{name} {help}\n# TYPE queuepace_{name} {kind}");
        for (labels, value) in samples {
            let Some(value) = value else { continue };
            _ = writeln!(text, "queuepace_{name}{{project=\"{project}\"{labels}}} {value}");
        }
    };
    let version = label("version", env!("CARGO_PKG_VERSION"));
    family("build_info", "The version of queuepace.", vec![(version, Some(1.0))]);
    let warnings = one(Some(status.warnings.len() as f64));
    family("project_warnings", "Warnings that belong to no one pool.", warnings);
    let standby = one(Some(status.role == Some(Role::Standby)));
    family("standby", "Whether another instance leads.", standby);
    for (name, help, samples) in OF_POOLS {
        let of_pools = status.pools.iter().flat_map(|pool| {
            let own = label("pool", &pool.name);
            samples(pool).into_iter().map(move |(more, value)| (format!("{own}{more}"), value))
        });
        family(name, help, of_pools.collect());
    }
    text
}

fn one(value: Option<impl Into<f64>>) -> Samples {
    vec![(String::new(), value.map(Into::into))]
}

fn label(name: &str, value: &str) -> String {
    format!(",{name}=\"{}\"", escape(value))
}

fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
