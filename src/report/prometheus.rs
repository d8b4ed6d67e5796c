//! Renders the status in the Prometheus text format. An unknown value has no sample.

use std::fmt::Write;

use crate::model::{Alert, PoolStatus, Role, Status, WorkerCounts, variant_name};

struct MetricSample {
    /// The labels other than `project`, each with a leading comma.
    labels: String,
    value: Option<f64>,
}

/// A metric family that has samples for each pool.
struct PoolFamily {
    /// Without the prefix `queuepace_`.
    name: &'static str,
    help: &'static str,
    samples: fn(&PoolStatus) -> Vec<MetricSample>,
}

const POOL_FAMILIES: [PoolFamily; 21] = [
    PoolFamily {
        name: "workers",
        help: "Workers by state, in units of capacity.",
        samples: |pool| {
            let WorkerCounts { running, starting, draining } = pool.workers;
            let states = [("running", running), ("starting", starting), ("draining", draining)];
            states.map(|(state, count)| labelled("state", state, count)).into()
        },
    },
    PoolFamily {
        name: "desired_workers",
        help: "The count that was decided.",
        samples: |pool| unlabelled(pool.desired),
    },
    PoolFamily {
        name: "min_workers",
        help: "The minimum in force.",
        samples: |pool| unlabelled(Some(pool.min)),
    },
    PoolFamily {
        name: "max_workers",
        help: "The maximum in force.",
        samples: |pool| unlabelled(Some(pool.max)),
    },
    PoolFamily {
        name: "backlog_messages",
        help: "Ready and unacked messages.",
        samples: |pool| unlabelled(pool.backlog.map(|n| n as f64)),
    },
    PoolFamily {
        name: "ready_messages",
        help: "Messages that no worker holds.",
        samples: |pool| unlabelled(pool.ready.map(|n| n as f64)),
    },
    PoolFamily {
        name: "critical_time_seconds",
        help: "From send to finish, over the last five minutes.",
        samples: |pool| {
            let times = &pool.critical_time;
            let all =
                [("50", times.p50), ("95", times.p95), ("99", times.p99), ("sla", times.at_sla)];
            all.map(|(percentile, time)| labelled("percentile", percentile, time)).into()
        },
    },
    PoolFamily {
        name: "sla_limit_seconds",
        help: "The limit of the SLA in force.",
        samples: |pool| unlabelled(pool.sla_limit),
    },
    PoolFamily {
        name: "sla_target_ratio",
        help: "The share of messages that must be within the limit.",
        samples: |pool| unlabelled(pool.sla_percentile.map(|percentile| percentile / 100.0)),
    },
    PoolFamily {
        name: "oldest_age_seconds",
        help: "The age of the oldest unfinished message.",
        samples: |pool| unlabelled(pool.oldest_age),
    },
    PoolFamily {
        name: "service_time_seconds",
        help: "A message's mean time in a worker.",
        samples: |pool| unlabelled(pool.service_time),
    },
    PoolFamily {
        name: "startup_time_seconds",
        help: "How long a worker takes to start.",
        samples: |pool| unlabelled(pool.startup_time),
    },
    PoolFamily {
        name: "arrived_messages_total",
        help: "Messages that arrived.",
        samples: |pool| unlabelled(Some(pool.totals.arrived)),
    },
    PoolFamily {
        name: "finished_messages_total",
        help: "Messages finished under an SLA.",
        samples: |pool| unlabelled(Some(pool.totals.finished)),
    },
    PoolFamily {
        name: "late_messages_total",
        help: "Messages finished after the SLA's limit.",
        samples: |pool| unlabelled(Some(pool.totals.late)),
    },
    PoolFamily {
        name: "worker_seconds_total",
        help: "Time that workers have been up.",
        samples: |pool| unlabelled(Some(pool.totals.worker_seconds)),
    },
    PoolFamily {
        name: "scalings_total",
        help: "Changes of the desired count.",
        samples: |pool| {
            let all = [("out", pool.totals.scaled_out), ("in", pool.totals.scaled_in)];
            all.map(|(direction, count)| labelled("direction", direction, Some(count))).into()
        },
    },
    PoolFamily {
        name: "paused",
        help: "Whether an operator has paused the pool.",
        samples: |pool| unlabelled(Some(pool.hold.is_some_and(|hold| hold.workers.is_none()))),
    },
    PoolFamily {
        name: "overridden",
        help: "Whether an operator has set the count.",
        samples: |pool| unlabelled(Some(pool.hold.is_some_and(|hold| hold.workers.is_some()))),
    },
    PoolFamily {
        name: "warnings",
        help: "Warnings in force.",
        samples: |pool| unlabelled(Some(pool.warnings.len() as f64)),
    },
    PoolFamily {
        name: "alert",
        help: "Whether an alert is on.",
        samples: |pool| {
            let is_on = |alert| Some(pool.alerts.contains(&alert));
            Alert::ALL.map(|alert| labelled("alert", &variant_name(alert), is_on(alert))).into()
        },
    },
];

pub fn text(status: &Status) -> String {
    let project = escape(&status.project);
    let mut text = String::new();
    let mut write_family = |name: &str, help: &str, samples: Vec<MetricSample>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(text, "# HELP queuepace_{name} {help}\n# TYPE queuepace_{name} {kind}");
        for MetricSample { labels, value } in samples {
            let Some(value) = value else { continue };
            _ = writeln!(text, "queuepace_{name}{{project=\"{project}\"{labels}}} {value}");
        }
    };
    let version = labelled("version", env!("CARGO_PKG_VERSION"), Some(1.0));
    write_family("build_info", "The version of queuepace.", vec![version]);
    let warnings = unlabelled(Some(status.warnings.len() as f64));
    write_family("project_warnings", "Warnings that belong to no one pool.", warnings);
    let standby = unlabelled(Some(status.role == Some(Role::Standby)));
    write_family("standby", "Whether another instance leads.", standby);
    for family in POOL_FAMILIES {
        let mut samples = Vec::new();
        for pool in &status.pools {
            for mut sample in (family.samples)(pool) {
                sample.labels.insert_str(0, &label("pool", &pool.name));
                samples.push(sample);
            }
        }
        write_family(family.name, family.help, samples);
    }
    text
}

fn labelled(name: &str, label_value: &str, value: Option<impl Into<f64>>) -> MetricSample {
    MetricSample { labels: label(name, label_value), value: value.map(Into::into) }
}

fn unlabelled(value: Option<impl Into<f64>>) -> Vec<MetricSample> {
    vec![MetricSample { labels: String::new(), value: value.map(Into::into) }]
}

fn label(name: &str, value: &str) -> String {
    format!(",{name}=\"{}\"", escape(value))
}

fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
