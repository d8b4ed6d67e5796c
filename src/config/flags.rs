//! The command-line flags, and how they override the settings file.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::{
    deployed::pod_namespace,
    file::File,
    problem::{Invalid, Problem},
    settings::Settings,
    substitute::SecretFiles,
    workers::parse_env_variable,
};

const DEFAULT_FILE: &str = "queuepace.toml";

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct Flags {
    /// The settings file [default: queuepace.toml, if it is there and no pool is given by flags]
    #[arg(long, short, value_name = "FILE", env = "QUEUEPACE_CONFIG")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub broker: BrokerFlags,
    /// Only this project's containers are touched [default: the Compose project, the stack, the
    /// namespace, or the folder]
    #[arg(long, value_name = "NAME", env = "QUEUEPACE_PROJECT")]
    pub project: Option<String>,
    /// Scale the annotated workloads of this Kubernetes namespace [default: in a pod, its own]
    #[arg(long, value_name = "NAME", env = "QUEUEPACE_NAMESPACE")]
    pub namespace: Option<String>,
    /// Where the HTTP API listens [default: 127.0.0.1:7467]
    #[arg(long, value_name = "ADDRESS", env = "QUEUEPACE_LISTEN")]
    pub listen: Option<String>,
    #[command(flatten)]
    pub pool: PoolFlags,
}

#[derive(Clone, Default, clap::Args)]
pub struct BrokerFlags {
    /// amqp://USER:PASSWORD@HOST/VHOST, or amqps://; for a cluster, HOST,HOST,HOST
    #[arg(id = "broker", long, value_name = "URL", env = "QUEUEPACE_BROKER")]
    #[arg(hide_env_values = true)]
    pub url: Option<String>,
    /// The management API, or "off" [default: on the broker's hosts]
    #[arg(long, value_name = "URL", env = "QUEUEPACE_MANAGEMENT_URL", hide_env_values = true)]
    management_url: Option<String>,
    /// The Prometheus plugin of each node, or "off" [default: on the broker's hosts]
    #[arg(long, value_name = "URL", env = "QUEUEPACE_PROMETHEUS_URL", hide_env_values = true)]
    prometheus_url: Option<String>,
    /// The authority of the broker's certificates [default: the system's]
    #[arg(long, value_name = "FILE", env = "QUEUEPACE_TLS_CA")]
    tls_ca: Option<PathBuf>,
    /// A client certificate for the broker and its APIs
    #[arg(long, value_name = "FILE", env = "QUEUEPACE_TLS_CERT")]
    tls_cert: Option<PathBuf>,
    /// Its key [default: in the certificate's file]
    #[arg(long, value_name = "FILE", env = "QUEUEPACE_TLS_KEY")]
    tls_key: Option<PathBuf>,
}

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "One pool, without a file")]
pub struct PoolFlags {
    /// The queue that the workers consume; repeat it for several, or use *
    #[arg(long, value_name = "NAME")]
    pub queue: Vec<String>,
    /// Such as "p95 < 5s": 95% of messages are finished within 5 s of being sent
    #[arg(long)]
    pub sla: Option<String>,
    /// Aim this far under the SLA's limit, such as 30%
    #[arg(long, value_name = "PERCENT")]
    pub headroom: Option<String>,
    /// The fewest workers [default: 0 for an image, 1 for a service]
    #[arg(long, value_name = "N")]
    pub min: Option<String>,
    /// The most workers [default: 10]
    #[arg(long, value_name = "N")]
    pub max: Option<String>,
    /// How long a worker may take to finish after its stop signal [default: 30m]
    #[arg(long, value_name = "TIME")]
    pub drain_timeout: Option<String>,
    /// How long a new worker may take to get to work [default: 2m]
    #[arg(long, value_name = "TIME")]
    pub start_timeout: Option<String>,
    /// Take exact times from the audit copies of NServiceBus or Rebus that go to this exchange
    #[arg(long, value_name = "NAME")]
    pub audit_exchange: Option<String>,
    /// The routing key of those copies [default: audit]
    #[arg(long, value_name = "KEY")]
    pub audit_key: Option<String>,
    /// Take exact times from Celery's events
    #[arg(long)]
    pub celery_events: bool,
    /// Scale this Compose service
    #[arg(long, value_name = "NAME", group = "workers")]
    pub service: Option<String>,
    /// Scale this Swarm service
    #[arg(long, value_name = "NAME", group = "workers")]
    pub swarm_service: Option<String>,
    /// Scale this Deployment on Kubernetes
    #[arg(long, value_name = "NAME", group = "workers")]
    pub deployment: Option<String>,
    /// Scale this StatefulSet on Kubernetes
    #[arg(long, value_name = "NAME", group = "workers")]
    pub statefulset: Option<String>,
    /// Start workers from this image
    #[arg(long, value_name = "NAME", group = "workers")]
    pub image: Option<String>,
    /// A variable for the workers; KEY alone passes on our own
    #[arg(long, short, value_name = "KEY=VALUE", requires = "image")]
    pub env: Vec<String>,
    /// A file of KEY=VALUE lines for the workers
    #[arg(long, value_name = "FILE", requires = "image")]
    pub env_file: Vec<String>,
    /// A Docker network for the workers
    #[arg(long, value_name = "NAME", requires = "image")]
    pub network: Vec<String>,
    /// A volume or folder for the workers
    #[arg(long, value_name = "SOURCE:TARGET[:ro]", requires = "image")]
    pub mount: Vec<String>,
    /// The most cores that a worker may use
    #[arg(long, value_name = "N", requires = "image")]
    pub cpus: Option<String>,
    /// The most memory that a worker may use, such as 512m
    #[arg(long, value_name = "SIZE", requires = "image")]
    pub memory: Option<String>,
    /// The workers' command [default: the image's]
    #[arg(last = true, requires = "image")]
    pub command: Vec<String>,
}

impl Flags {
    /// The checked settings of the file, if there is one, with the flags on top.
    pub fn load(&self) -> Result<Settings, Invalid> {
        self.load_with(self.file()?.as_ref(), |name| std::env::var(name).ok())
    }

    pub fn file(&self) -> Result<Option<File>, Invalid> {
        let default = Path::new(DEFAULT_FILE);
        let use_default = self.pool.table()?.is_empty() && default.exists();
        let path = self.config.as_deref().or(use_default.then_some(default));
        path.map(File::read).transpose()
    }

    /// Like [`Self::load`], for a given file. Its `${NAME}` references are looked up in
    /// `variables`.
    pub fn load_with(
        &self,
        file: Option<&File>,
        variables: impl Fn(&str) -> Option<String>,
    ) -> Result<Settings, Invalid> {
        let mut flags = self.table()?;
        let mut secrets = SecretFiles::default();
        secrets.substitute_in_flags(&mut flags).map_err(explain_flag_problem)?;
        let pod_namespace = pod_namespace(&variables);
        let Some(file) = file else {
            let mut settings = Settings::from_table(flags, Path::new(""), pod_namespace)
                .map_err(explain_flag_problem)?;
            let amqp = &settings.broker.amqp;
            settings.fallback_project = settings.pools.first().map(|pool| {
                if self.pool.service.is_some() {
                    return compose_project_of(Path::new(""));
                }
                // The smallest node is used, so that the order of the nodes does not matter.
                let node = amqp.nodes.iter().min().expect("a broker has a node");
                format!("{}-{}-{}-{}", node.host, node.port, amqp.vhost, pool.name)
                    .replace("/-", "")
            });
            return Ok(settings.with_secret_files(&secrets));
        };
        if flags.contains_key("pools") {
            return Err(Invalid(
                "a pool is given by flags and there is a settings file: put the pool in the file"
                    .into(),
            ));
        }
        let mut table = file.table()?;
        secrets
            .substitute_in_file(&mut table, file.folder(), &variables)
            .map_err(|it| file.explain(&it))?;
        merge(&mut table, flags.clone());
        let mut settings =
            Settings::from_table(table, file.folder(), pod_namespace).map_err(|problem| {
                // The problem is in a flag if the flags have a value at its path.
                let flags = Value::Table(flags);
                match problem.path.iter().try_fold(&flags, |value, key| value.get(key)) {
                    Some(Value::String(_)) => explain_flag_problem(problem),
                    _ => file.explain(&problem),
                }
            })?;
        settings.fallback_project = Some(compose_project_of(file.folder()));
        settings.file = Some(file.path().into());
        Ok(settings.with_secret_files(&secrets))
    }

    fn table(&self) -> Result<Table, Invalid> {
        let pool = self.pool.table()?;
        let mut pools = Table::new();
        if !pool.is_empty() {
            let kinds = ["docker", "compose", "swarm", "kubernetes"];
            let missing_flag = match self.pool.queue.first() {
                None => Some("--queue NAME"),
                _ if !kinds.iter().any(|kind| pool.contains_key(*kind)) => Some(
                    "--image NAME or --service NAME (on a cluster: --swarm-service, --deployment \
                     or --statefulset)",
                ),
                _ => self.pool.sla.is_none().then_some("--sla \"p95 < 5s\""),
            };
            if let Some(flag) = missing_flag {
                return Err(Invalid(format!("a pool that is given by flags also needs {flag}")));
            }
            pools.insert(self.pool.queue[0].clone(), pool.into());
        }
        Ok(table_of([
            ("project", string_value(&self.project)),
            ("namespace", string_value(&self.namespace)),
            ("broker", table_value(self.broker.table())),
            ("http", table_value(table_of([("listen", string_value(&self.listen))]))),
            ("pools", table_value(pools)),
        ]))
    }
}

/// The project name that Compose would derive from a folder.
fn compose_project_of(folder: &Path) -> String {
    let folder = folder.join(".").canonicalize().unwrap_or_default();
    compose_name(&folder.file_name().map_or("queuepace".into(), |name| name.to_string_lossy()))
}

impl BrokerFlags {
    fn table(&self) -> Table {
        // The paths are made absolute, or they would be resolved against the settings file's
        // folder.
        let file = |flag: &Option<PathBuf>| {
            Some(std::path::absolute(flag.as_ref()?).ok()?.to_str()?.into())
        };
        let files = [("ca", &self.tls_ca), ("cert", &self.tls_cert), ("key", &self.tls_key)];
        table_of([
            ("url", string_value(&self.url)),
            ("management_url", string_value(&self.management_url)),
            ("prometheus_url", string_value(&self.prometheus_url)),
            ("tls", table_value(table_of(files.map(|(key, flag)| (key, file(flag)))))),
        ])
    }
}

impl PoolFlags {
    fn table(&self) -> Result<Table, Invalid> {
        let env = self.env.iter().map(|text| match parse_env_variable(text) {
            Ok((name, value)) => Ok((name, value.into())),
            Err(cause) => Err(Invalid(format!("--env: {cause}"))),
        });
        let docker = table_of([
            ("image", string_value(&self.image)),
            ("command", array_value(&self.command)),
            ("env", table_value(env.collect::<Result<_, _>>()?)),
            ("env_file", array_value(&self.env_file)),
            ("network", array_value(&self.network)),
            ("mounts", array_value(&self.mount)),
            ("cpus", string_value(&self.cpus)),
            ("memory", string_value(&self.memory)),
        ]);
        let kubernetes = table_of([
            ("deployment", string_value(&self.deployment)),
            ("statefulset", string_value(&self.statefulset)),
        ]);
        Ok(table_of([
            ("queue", array_value(&self.queue)),
            ("sla", string_value(&self.sla)),
            ("headroom", string_value(&self.headroom)),
            ("min", string_value(&self.min)),
            ("max", string_value(&self.max)),
            ("drain_timeout", string_value(&self.drain_timeout)),
            ("start_timeout", string_value(&self.start_timeout)),
            ("audit_exchange", string_value(&self.audit_exchange)),
            ("audit_key", string_value(&self.audit_key)),
            ("celery_events", self.celery_events.then_some(true.into())),
            ("docker", table_value(docker)),
            ("compose", table_value(table_of([("service", string_value(&self.service))]))),
            ("swarm", table_value(table_of([("service", string_value(&self.swarm_service))]))),
            ("kubernetes", table_value(kubernetes)),
        ]))
    }
}

/// Names the flag that a key came from.
fn explain_flag_problem(Problem { path, message }: Problem) -> Invalid {
    let flag = match path.last().map(String::as_str) {
        None | Some("broker") => return Invalid(message),
        Some("url") => "broker",
        Some("service") if path.ends_with(&["swarm".into(), "service".into()]) => "swarm-service",
        Some("mounts") => "mount",
        Some(_) if path.iter().any(|key| key == "env") => "env",
        Some(key @ ("ca" | "cert" | "key")) => &format!("tls-{key}"),
        Some(key) => key,
    };
    Invalid(format!("--{}: {message}", flag.replace('_', "-")))
}

/// Normalizes a folder's name as Compose does, so that both derive the same project from it.
fn compose_name(folder: &str) -> String {
    let allowed = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    let name: String = folder.to_lowercase().chars().filter(allowed).collect();
    match name.trim_start_matches(['-', '_']) {
        "" => folder.into(),
        name => name.into(),
    }
}

/// Builds a table of the keys that have a value.
fn table_of<const N: usize>(keys: [(&str, Option<Value>); N]) -> Table {
    keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}

fn string_value(flag: &Option<String>) -> Option<Value> {
    flag.clone().map(Value::from)
}

fn array_value(flags: &[String]) -> Option<Value> {
    (!flags.is_empty()).then(|| flags.to_vec().into())
}

fn table_value(table: Table) -> Option<Value> {
    (!table.is_empty()).then(|| table.into())
}

fn merge(base: &mut Table, overrides: Table) {
    for (key, value) in overrides {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(overrides)) => merge(base, overrides),
            (_, value) => {
                base.insert(key, value);
            }
        }
    }
}
